#include "base/frame.h"

#include <endian.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "base/error.h"

namespace forkd {
namespace {

void check_frame_size(size_t size) {
  if (size > max_frame_bytes) {
    fail(ErrorCode::invalid_argument, "a frame of ", size, " bytes exceeds the limit of ", max_frame_bytes);
  }
}

}  // namespace

void append_frame(std::string& out, std::string_view payload) {
  check_frame_size(payload.size());
  const uint32_t length = htobe32(static_cast<uint32_t>(payload.size()));
  out.append(reinterpret_cast<const char*>(&length), sizeof length);
  out += payload;
}

std::span<char> FrameDecoder::space() {
  if (begin_ > 0) {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= begin_;
    begin_ = 0;
  }
  // The buffer grows with the bytes that arrive, never with the length that a peer claims.
  constexpr size_t least_space = 4096;
  if (buffer_.size() - end_ < least_space) buffer_.resize(std::max(buffer_.size() * 2, 2 * least_space));
  return std::span(buffer_).subspan(end_);
}

std::optional<std::string_view> FrameDecoder::next() {
  if (end_ - begin_ < frame_header_bytes) return std::nullopt;
  uint32_t length = 0;
  std::memcpy(&length, buffer_.data() + begin_, sizeof length);
  const size_t size = be32toh(length);
  check_frame_size(size);
  if (end_ - begin_ - frame_header_bytes < size) return std::nullopt;
  const std::string_view frame(buffer_.data() + begin_ + frame_header_bytes, size);
  begin_ += frame_header_bytes + size;
  return frame;
}

}  // namespace forkd
