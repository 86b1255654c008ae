#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "forkd/http/failure.h"

// HTTP/1.1 messages as bytes, without any I/O.
namespace forkd::http {

constexpr size_t max_head_bytes = 32 * kib;
constexpr size_t max_fields = 128;

using Fields = std::vector<std::pair<std::string, std::string>>;

struct Head {
  // The value of the first field of that name, which is given in lower case. It is empty if there is no such field.
  std::string field(std::string_view name) const;
  // The Content-Type in lower case, without its parameters.
  std::string media_type() const;

  std::string method;
  std::string target;
  Status status = Status::ok;
  Fields fields;
  std::optional<uint64_t> content_length;
  bool chunked = false;
  bool is_http_1_0 = false;
  bool keep_alive = false;
  bool upgrade = false;
};

// Parses one message. It throws a Failure for one that is malformed or beyond the limits.
class MessageParser {
 public:
  enum class Kind : uint8_t { request, response, response_to_head };

  explicit MessageParser(Kind kind);
  MessageParser(const MessageParser&) = delete;
  MessageParser& operator=(const MessageParser&) = delete;
  ~MessageParser();

  // Takes what it can from the front of `input`, and nothing beyond the message. Returns the body's bytes among it.
  // A call that completes the head stops there.
  std::string feed(std::string& input);
  // The stream has ended, which throws unless that completes the message.
  void feed_end();

  bool has_head() const;
  bool done() const;
  const Head& head() const;

  class Engine;

 private:
  std::unique_ptr<Engine> engine_;
  size_t head_bytes_ = 0;
};

std::string format_head(std::string_view first_line, const Fields& fields);
std::string status_line(Status status);
// An empty chunk ends a body.
std::string format_chunk(std::string_view bytes);

}  // namespace forkd::http
