#pragma once

#include <poll.h>
#include <unistd.h>

#include <string>

#include "base/error.h"
#include "base/fd.h"
#include "base/units.h"

// Blocking transfers for the clients and servers of these tests.
namespace forkd::test {

inline void send_text(const Fd& fd, std::string_view text) {
  write_all(fd.get(), bytes_of(text), "a test's stream");
}

// Returns less only if the stream ends.
inline std::string receive_text(const Fd& fd, size_t count) {
  std::string text(count, '\0');
  text.resize(read_fully(fd.get(), std::as_writable_bytes(std::span(text)), "a test's stream"));
  return text;
}

inline std::string receive_rest(const Fd& fd) {
  std::string text;
  for (std::string part; !(part = receive_text(fd, 64 * kib)).empty();) text += part;
  return text;
}

// Whether the other end closes. The limit only turns a hang into a failure.
inline bool hangs_up(const Fd& fd) {
  pollfd state{.fd = fd.get()};
  return check(::poll(&state, 1, 60'000), "wait for a hang-up") == 1 && (state.revents & POLLHUP) != 0;
}

}  // namespace forkd::test
