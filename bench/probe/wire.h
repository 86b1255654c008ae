#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

// As much of Protobuf's encoding as the probe needs, with no library under it.
namespace forkd::probe {

using Bytes = std::span<const char>;

template <size_t size>
constexpr Bytes literal(const char (&text)[size]) {  // NOLINT(modernize-avoid-c-arrays): a string literal
  return {text, size - 1};
}

enum WireType : uint8_t { varint_type = 0, fixed64_type = 1, bytes_type = 2, fixed32_type = 5 };

struct Field {
  uint64_t number = 0;
  uint64_t value = 0;
  Bytes bytes;
};

class Reader {
 public:
  explicit Reader(Bytes message) : rest_(message) {}

  // A field that is cut short yields what there is of it.
  bool next(Field& field) {
    if (rest_.empty()) return false;
    const uint64_t key = varint();
    field = {.number = key >> 3};
    if ((key & 7) == varint_type) {
      field.value = varint();
    } else if ((key & 7) == bytes_type) {
      field.bytes = take(varint());
    } else {
      unsigned shift = 0;
      for (const char byte : take((key & 7) == fixed32_type ? 4 : 8)) {
        field.value |= uint64_t{static_cast<uint8_t>(byte)} << shift;
        shift += 8;
      }
    }
    return true;
  }

 private:
  Bytes take(uint64_t count) {
    const Bytes taken = rest_.first(count < rest_.size() ? count : rest_.size());
    rest_ = rest_.subspan(taken.size());
    return taken;
  }

  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(take(1)[0]);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    return value;
  }

  Bytes rest_;
};

// A short run of bytes. What does not fit is dropped.
class Writer {
 public:
  Bytes bytes() const { return {buffer_.data(), size_}; }

  Writer& byte(uint64_t value) {
    if (size_ < buffer_.size()) buffer_[size_++] = static_cast<char>(value);
    return *this;
  }
  Writer& raw(Bytes text) {
    for (const char c : text) byte(c);
    return *this;
  }

  Writer& varint_field(uint32_t number, uint64_t value) { return varint(number << 3 | varint_type).varint(value); }
  Writer& bytes_field(uint32_t number, Bytes value) {
    return varint(number << 3 | bytes_type).varint(value.size()).raw(value);
  }
  Writer& fixed64_field(uint32_t number, uint64_t value) {
    varint(number << 3 | fixed64_type);
    for (unsigned shift = 0; shift < 64; shift += 8) byte(value >> shift);
    return *this;
  }

 private:
  Writer& varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) byte(value | 0x80);
    return byte(value);
  }

  std::array<char, 152> buffer_{};
  size_t size_ = 0;
};

}  // namespace forkd::probe
