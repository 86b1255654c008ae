#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace forkd {

// Owns a range of mapped memory.
class Mapping {
 public:
  Mapping() = default;
  // The arguments are those of mmap(2).
  Mapping(size_t size, int protection, int flags, int fd = -1, uint64_t offset = 0, void* address = nullptr);
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

// The whole of a file, read-only. An empty file gives an empty mapping.
Mapping map_for_reading(int fd);

}  // namespace forkd
