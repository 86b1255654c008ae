#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

namespace forkd {

// Owns a file descriptor. A plain `int` parameter borrows one.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept;
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release() { return std::exchange(fd_, -1); }
  void reset();

 private:
  int fd_ = -1;
};

Fd duplicate(int fd);
void set_nonblocking(int fd);

struct Pipe {
  Fd read_end;
  Fd write_end;
};
Pipe make_pipe();

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}
inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Blocking transfers. `what` names the object in errors.

// Returns fewer bytes than asked for only at the end of the input.
size_t read_fully(int fd, std::span<std::byte> buffer, std::string_view what);
void write_all(int fd, std::span<const std::byte> bytes, std::string_view what);
// A file that ends early is ErrorCode::damaged.
void read_at(int fd, std::span<std::byte> buffer, uint64_t offset, std::string_view what);
void write_at(int fd, std::span<const std::byte> bytes, uint64_t offset, std::string_view what);

}  // namespace forkd
