#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// Frames on a byte stream: a four-byte big-endian length, then that many bytes.
namespace forkd {

constexpr size_t frame_header_bytes = 4;
constexpr size_t max_frame_bytes = size_t{4} << 20;

void append_frame(std::string& out, std::string_view payload);

// Cuts a stream into frames. Read into space(), report the count to commit(), then call next() until it is empty.
class FrameDecoder {
 public:
  std::span<char> space();
  void commit(size_t count) { end_ += count; }

  // The view lasts until the next call of space(). Throws on a length above max_frame_bytes.
  std::optional<std::string_view> next();
  bool holds_partial_frame() const { return begin_ != end_; }

 private:
  std::string buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace forkd
