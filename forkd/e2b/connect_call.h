#pragma once

#include "base/async/semaphore.h"
#include "forkd/e2b/context.h"
#include "forkd/e2b/json.h"

namespace forkd::e2b {

// One call of the Connect protocol, in its JSON encoding. A unary call has plain bodies. A streaming one has
// envelopes, of a flag byte, a big-endian length and a message, and its outcome comes in the last.
class ConnectCall {
 public:
  using Service = Task<> (*)(ConnectCall& call);
  // Runs the service, and reports what it throws.
  static Task<> serve(Context& context, Service service);

  // Answers a call with an error, without running any service.
  static Task<> reject(Context& context, Failure failure);

  Context& context;

  const std::string& method() const { return method_; }
  // The guest's user that the header Authorization names. It is empty for the default user.
  std::string user() const;
  // It is zero if the client has set no timeout.
  uint64_t timeout_ms() const { return timeout_ms_; }

  // Only input for a command may be larger than max_json_bytes.
  enum class Size : uint8_t { small, large };
  // These are for a unary call.
  Task<JsonObject> request(Size size = Size::small);
  Task<> reply(const json::object& message);
  Task<> reply();
  Task<> refuse_as(std::string_view code, Failure failure);

  // These are for a streaming call.
  Task<std::optional<JsonObject>> receive(Size size = Size::small);
  Task<JsonObject> receive_only();
  Task<> send(const json::object& message);
  Task<> finish();
  // The link's next reply. Sends `keepalive` while there is none, and throws at the client's deadline.
  Task<proto::Reply> await_reply(const json::object& keepalive);

 private:
  explicit ConnectCall(Context& its_context);

  void read_timeout();
  void require_encoding(std::string_view media_type) const;
  Task<> reserve_memory(uint64_t bytes, Size size);
  Task<bool> fill(size_t bytes);
  Task<> send_envelope(uint8_t flags, std::string text);

  std::string method_;
  uint64_t timeout_ms_ = 0;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::string input_;
  Semaphore::Permit large_message_permit_;
};

Task<> serve_process(ConnectCall& call);
Task<> serve_filesystem(ConnectCall& call);

}  // namespace forkd::e2b
