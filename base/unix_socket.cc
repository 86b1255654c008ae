#include "base/unix_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "base/error.h"

namespace forkd {
namespace {

sockaddr_un address_of(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    fail(ErrorCode::invalid_argument, "a socket's path must have 1 to ", sizeof address.sun_path - 1, " bytes: '", path,
         "'");
  }
  path.copy(address.sun_path, path.size());
  return address;
}

Fd make_stream_socket() {
  return Fd(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "create a socket"));
}

void remove_stale_socket(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode)) fail(ErrorCode::conflict, path, " exists and is not a socket");
  try {
    connect_unix(path);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    check(::unlink(path.c_str()), "remove the stale socket ", path);
    return;
  }
  fail(ErrorCode::conflict, "another process already listens on ", path);
}

}  // namespace

Fd connect_unix(const std::string& path) {
  const sockaddr_un address = address_of(path);
  Fd socket = make_stream_socket();
  const int result = retry_interrupted(
      [&] { return ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address); });
  if (result < 0 && (errno == ENOENT || errno == ECONNREFUSED)) {
    fail(ErrorCode::unavailable, "nothing listens on ", path);
  }
  check(result, "connect to ", path);
  return socket;
}

std::pair<Fd, Fd> make_stream_pair() {
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "create a socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

UnixListener::UnixListener(std::string path) : path_(std::move(path)), socket_(make_stream_socket()) {
  const sockaddr_un address = address_of(path_);
  remove_stale_socket(path_);
  // Linux gives the name the socket's own mode, so there is no moment at which others could connect.
  check(::fchmod(socket_.get(), 0600), "restrict ", path_);
  check(::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind ", path_);
  check(::listen(socket_.get(), SOMAXCONN), "listen on ", path_);
}

UnixListener::~UnixListener() {
  ::unlink(path_.c_str());
}

}  // namespace forkd
