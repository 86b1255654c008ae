#pragma once

#include <string>
#include <utility>

#include "base/fd.h"

namespace forkd {

// A stream socket. If nobody listens, the error is ErrorCode::unavailable.
Fd connect_unix(const std::string& path);

// Two stream sockets that are connected to each other.
std::pair<Fd, Fd> make_stream_pair();

// A listening stream socket that only this user can reach, and its name in the file system.
class UnixListener {
 public:
  // Replaces a socket that a dead process left. If a live one listens, the error is ErrorCode::conflict.
  explicit UnixListener(std::string path);
  UnixListener(const UnixListener&) = delete;
  UnixListener& operator=(const UnixListener&) = delete;
  ~UnixListener();

  int fd() const { return socket_.get(); }

 private:
  std::string path_;
  Fd socket_;
};

}  // namespace forkd
