#include "client/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/error.h"
#include "base/unix_socket.h"
#include "proto/errors.h"

namespace forkd::client {
namespace {

Fd connect_to_daemon(const std::string& path) {
  try {
    return connect_unix(path);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable) throw;
    fail(ErrorCode::unavailable, "no daemon listens on ", path,
         "; start one by running `forkd`, or name its socket in FORKD_SOCKET");
  }
}

}  // namespace

Connection::Connection(const std::string& socket_path) : socket_(connect_to_daemon(socket_path)) {}

uint64_t Connection::start(proto::Request request) {
  request.set_id(next_id());
  send(request);
  return request.id();
}

void Connection::send(const proto::Request& request) {
  queue(request);
  flush();
}

proto::Reply Connection::receive(uint64_t id) {
  flush();
  for (;;) {
    if (auto reply = take(id)) return std::move(*reply);
    read(0);
  }
}

void Connection::abandon(uint64_t id) {
  const bool ended = std::ranges::any_of(kept_, [&](const auto& reply) { return reply.id() == id && reply.last(); });
  std::erase_if(kept_, [&](const auto& reply) { return reply.id() == id; });
  if (ended) return;
  abandoned_.insert(id);
  proto::Request request;
  request.set_id(id);
  request.mutable_cancel();
  queue(request);
  write_available();
}

void Connection::queue(const proto::Request& request) {
  append_frame(outgoing_, request.SerializeAsString());
}

void Connection::write_available() {
  if (outgoing_.empty()) return;
  const auto count = ::send(fd(), outgoing_.data(), outgoing_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count < 0 && (errno == EPIPE || errno == ECONNRESET)) {
    // The daemon may have said why it hung up, so reporting this is left to the next read.
    outgoing_.clear();
    return;
  }
  outgoing_.erase(0, check(count, "write to the daemon"));
}

void Connection::read_available() {
  read(MSG_DONTWAIT);
}

std::optional<proto::Reply> Connection::take(uint64_t id) {
  const auto wanted = [&](const proto::Reply& reply) { return id == any_call || reply.id() == id; };
  if (const auto found = std::ranges::find_if(kept_, wanted); found != kept_.end()) {
    proto::Reply reply = std::move(*found);
    kept_.erase(found);
    return reply;
  }
  while (const auto frame = decoder_.next()) {
    proto::Reply reply;
    if (!reply.ParseFromArray(frame->data(), static_cast<int>(frame->size()))) {
      fail(ErrorCode::internal, "the daemon's reply is malformed; check that the socket is forkd's");
    }
    if (reply.id() == 0) {
      throw_if_error(reply);
    } else if (abandoned_.contains(reply.id())) {
      if (reply.last()) abandoned_.erase(reply.id());
    } else if (wanted(reply)) {
      return reply;
    } else {
      kept_.push_back(std::move(reply));
    }
  }
  if (closed_) fail(ErrorCode::unavailable, "the daemon closed the connection; see its log for the cause");
  return std::nullopt;
}

void Connection::flush() {
  for (write_available(); has_queued(); write_available()) {
    pollfd socket{.fd = fd(), .events = static_cast<short>(closed_ ? POLLOUT : POLLIN | POLLOUT)};
    check(retry_interrupted([&] { return ::poll(&socket, 1, -1); }), "wait for the daemon");
    if ((socket.revents & POLLIN) != 0) read_available();
  }
}

void Connection::read(int flags) {
  // A thread that waits in recv() is also woken when the daemon reads its request, just as both have least time.
  pollfd socket{.fd = fd(), .events = POLLIN};
  if (flags == 0) check(retry_interrupted([&] { return ::poll(&socket, 1, -1); }), "wait for the daemon");
  const auto space = decoder_.space();
  const auto count = retry_interrupted([&] { return ::recv(fd(), space.data(), space.size(), flags); });
  if (count < 0 && errno == EAGAIN) return;
  if (count == 0 || (count < 0 && errno == ECONNRESET)) {
    closed_ = true;
    return;
  }
  decoder_.commit(check(count, "read from the daemon"));
}

void throw_if_error(const proto::Reply& reply) {
  if (!reply.has_error()) return;
  const proto::Error& error = reply.error();
  if (error.resource().empty()) throw from_proto(error);
  throw Refusal(error.resource(), error.message(), std::chrono::milliseconds(error.retry_after_ms()));
}

}  // namespace forkd::client
