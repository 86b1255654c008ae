#pragma once

#include <memory>
#include <optional>
#include <string>

// Decoders for the two encodings that an upload can have. Both hold a bounded amount, and throw a Failure on malformed
// input.
namespace forkd::http {

// multipart/form-data, of RFC 7578.
class MultipartDecoder {
 public:
  struct Event {
    enum class Kind : uint8_t { part_begins, contents, part_ends };
    Kind kind;
    std::string bytes;                     // The contents, or the name of the part's form field.
    std::optional<std::string> file_name;  // It can be set only where a part begins.
  };

  explicit MultipartDecoder(std::string_view content_type);

  // After each feed(), call next() until it is empty.
  void feed(std::string_view bytes);
  std::optional<Event> next();
  bool done() const { return state_ == State::epilogue; }

 private:
  enum class State : uint8_t { preamble, after_delimiter, contents, epilogue };

  std::optional<Event> take_part_head();

  std::string delimiter_;
  std::string buffer_ = "\r\n";  // The first delimiter needs no line ahead of it.
  State state_ = State::preamble;
};

class GzipDecoder {
 public:
  GzipDecoder();
  GzipDecoder(const GzipDecoder&) = delete;
  GzipDecoder& operator=(const GzipDecoder&) = delete;
  ~GzipDecoder();

  // After each feed(), call next() until it is empty.
  void feed(std::string bytes);
  std::string next();
  bool done() const { return done_; }

 private:
  struct Stream;
  std::unique_ptr<Stream> stream_;
  std::string input_;
  bool done_ = false;
};

}  // namespace forkd::http
