#pragma once

#include <sys/socket.h>

#include <array>
#include <string>

#include "base/async/task.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/frame.h"
#include "tests/fuzz/target.h"

// clang-format off
#include <boost/asio/io_context.hpp>
// clang-format on

namespace forkd::fuzz {

// Runs the handlers that are ready, and says whether there were any.
inline bool run_ready(asio::io_context& loop) {
  loop.restart();
  return loop.poll() > 0;
}

// The harness's end of a stream socket. It never waits.
class Peer {
 public:
  Peer() {
    std::array<int, 2> ends{};
    check(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), "make a socket pair");
    ours_ = Fd(ends[0]);
    theirs = Fd(ends[1]);
  }

  // Moves what can move, both ways, and says whether anything did.
  bool pump() {
    const ssize_t sent = unsent.empty() ? 0 : ::send(ours_.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (sent > 0) unsent.erase(0, sent);
    static std::array<char, 1 << 16> buffer;
    const ssize_t count = ::recv(ours_.get(), buffer.data(), buffer.size(), 0);
    if (count > 0) received.append(buffer.data(), count);
    ended = count == 0 || (count < 0 && errno != EAGAIN);
    return sent > 0 || count > 0;
  }
  void end_output() const { ::shutdown(ours_.get(), SHUT_WR); }
  void hang_up() const { ::shutdown(ours_.get(), SHUT_RDWR); }

  Fd theirs;
  std::string unsent;
  std::string received;
  bool ended = false;

 private:
  Fd ours_;
};

// Cuts the first whole frame from the front, without FrameDecoder's help.
inline std::optional<std::string> take_frame(std::string& stream) {
  if (stream.size() < frame_header_bytes) return {};
  size_t length = 0;
  for (const char byte : stream.substr(0, frame_header_bytes)) length = length << 8 | static_cast<uint8_t>(byte);
  if (stream.size() - frame_header_bytes < length) return {};
  std::string frame = stream.substr(frame_header_bytes, length);
  stream.erase(0, frame_header_bytes + length);
  return frame;
}

}  // namespace forkd::fuzz
