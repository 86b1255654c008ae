#pragma once

#include "base/async/semaphore.h"
#include "forkd/e2b/context.h"
#include "forkd/e2b/json.h"

namespace forkd::http {

// One call of the Connect protocol, in its JSON encoding. A unary call has plain bodies. A streaming one has
// envelopes, of a flag byte, a big-endian length and a message, and its outcome comes in the last.
class Rpc {
 public:
  using Service = Task<> (*)(Rpc& rpc);
  // Runs the service, and reports what it throws.
  static Task<> serve(Context& context, Service service);

  // Answers a call that no service gets to see.
  static Task<> turn_away(Context& context, Failure failure);

  Context& context;

  const std::string& method() const { return method_; }
  // From the header Authorization. Empty for the default.
  std::string user() const;
  // Zero if the client has set none.
  uint64_t timeout_ms() const { return timeout_ms_; }

  // Only input for a command may be larger than max_json_bytes.
  enum class Size : uint8_t { small, large };
  // These are for a unary call.
  Task<Members> request(Size size = Size::small);
  Task<> reply(const json::object& message);
  Task<> reply();
  Task<> refuse_as(std::string_view code, Failure failure);

  // These are for a streaming call.
  Task<std::optional<Members>> receive(Size size = Size::small);
  Task<Members> receive_only();
  Task<> send(const json::object& message);
  Task<> finish();
  // The link's next reply. Sends `keepalive` while there is none, and throws at the client's deadline.
  Task<proto::Reply> await_reply(const json::object& keepalive);

 private:
  explicit Rpc(Context& its_context);

  void read_timeout();
  void require_encoding(std::string_view media_type) const;
  Task<> make_room(uint64_t bytes, Size size);
  Task<bool> fill(size_t bytes);
  Task<> send_envelope(uint8_t flags, std::string text);

  std::string method_;
  uint64_t timeout_ms_ = 0;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::string input_;
  Semaphore::Permit room_;
};

Task<> serve_process(Rpc& rpc);
Task<> serve_filesystem(Rpc& rpc);

}  // namespace forkd::http
