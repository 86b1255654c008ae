#include "base/fd.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "base/error.h"

namespace forkd {

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    reset();
    fd_ = other.release();
  }
  return *this;
}

void Fd::reset() {
  if (fd_ >= 0) ::close(release());
}

Fd duplicate(int fd) {
  return Fd(check(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"));
}

void set_nonblocking(int fd) {
  const int flags = check(::fcntl(fd, F_GETFL), "read a descriptor's flags");
  check(::fcntl(fd, F_SETFL, flags | O_NONBLOCK), "make a descriptor non-blocking");
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  check(::pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

size_t read_fully(int fd, std::span<std::byte> buffer, std::string_view what) {
  size_t done = 0;
  while (done < buffer.size()) {
    const auto count =
        check(retry_interrupted([&] { return ::read(fd, buffer.data() + done, buffer.size() - done); }), "read ", what);
    if (count == 0) break;
    done += count;
  }
  return done;
}

void write_all(int fd, std::span<const std::byte> bytes, std::string_view what) {
  while (!bytes.empty()) {
    const auto count = retry_interrupted([&] { return ::write(fd, bytes.data(), bytes.size()); });
    bytes = bytes.subspan(check(count, "write ", what));
  }
}

void read_at(int fd, std::span<std::byte> buffer, uint64_t offset, std::string_view what) {
  while (!buffer.empty()) {
    const auto count =
        retry_interrupted([&] { return ::pread(fd, buffer.data(), buffer.size(), static_cast<off_t>(offset)); });
    if (check(count, "read ", what) == 0) fail(ErrorCode::damaged, what, " is cut short before byte ", offset);
    buffer = buffer.subspan(count);
    offset += count;
  }
}

void write_at(int fd, std::span<const std::byte> bytes, uint64_t offset, std::string_view what) {
  while (!bytes.empty()) {
    const auto count =
        retry_interrupted([&] { return ::pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    bytes = bytes.subspan(check(count, "write ", what));
    offset += count;
  }
}

}  // namespace forkd
