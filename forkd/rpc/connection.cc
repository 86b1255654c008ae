#include "forkd/rpc/connection.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <boost/asio/use_awaitable.hpp>

#include "forkd/rpc/call_table.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"

namespace forkd::daemon {
namespace {

// Of requests that wait for their call, and of replies that wait for the client. Beyond it, nothing more is read.
constexpr size_t max_queued_bytes = 2 * max_frame_bytes;
// Of one that opens a call.
constexpr size_t max_request_bytes = 256 * kib;

Task<> serve_call(Service& service, CallPtr call, proto::Request request) {
  try {
    co_await service.serve(call, std::move(request));
  } catch (const std::exception& error) {
    const bool internal = to_proto(error).code() == proto::Error::INTERNAL;
    spdlog::log(internal ? spdlog::level::err : spdlog::level::debug, "a call failed: {}", printable(error.what()));
    call->finish(error);
  }
}

}  // namespace

Task<> accept_connections(Fd listener, Service& service) {
  const Executor executor = co_await asio::this_coro::executor;
  set_nonblocking(listener.get());
  asio::posix::stream_descriptor socket(executor, listener.release());
  std::map<uid_t, size_t> open_counts;
  for (uint64_t number = 1;; ++number) {
    co_await socket.async_wait(asio::posix::stream_descriptor::wait_read, asio::use_awaitable);
    try {
      Fd client(::accept4(socket.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!client && (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR)) continue;
      check(client.get(), "accept a client");
      ucred peer{};
      socklen_t size = sizeof peer;
      check(::getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a client");
      auto connection = std::make_shared<Connection>(executor, std::move(client), number, peer.uid, service);
      spawn(executor, Connection::run(std::move(connection), open_counts[peer.uid]));
      continue;
    } catch (const std::exception& error) {
      spdlog::warn("{}", error.what());
    }
    // The client stays in the socket's queue until a descriptor is free.
    co_await sleep_for(std::chrono::seconds(1));
  }
}

Task<> Connection::run(std::shared_ptr<Connection> self, size_t& open_count) {
  try {
    const uid_t uid = self->peer_.uid;
    if (++open_count > max_connections_per_user && uid != 0 && uid != ::geteuid()) {
      fail(ErrorCode::exhausted, "user ", uid, " has ", max_connections_per_user, " connections open already");
    }
    co_await self->read_frames();
  } catch (const std::exception& error) {
    spdlog::debug("closing a connection: {}", error.what());
    proto::Reply reply;
    reply.set_last(true);
    *reply.mutable_error() = to_proto(error);
    self->write(reply);
  }
  --open_count;
  self->broken_ = true;
  self->socket_.close();
  for (const auto& [id, call] : std::exchange(self->calls_, {})) call->cancel();
  self->service_.disconnected(self->number_);
}

Task<> Connection::read_frames() {
  while (!broken_) {
    if (!has_room()) {
      // Nothing is read meanwhile, so the end of the input would not show that the client has gone.
      const bool woken = co_await room_made_.wait(Clock::now() + std::chrono::seconds(1));
      if (pollfd gone{.fd = socket_.native_handle()}; !woken && ::poll(&gone, 1, 0) > 0) co_return;
    } else if (const auto frame = decoder_.next()) {
      dispatch(*frame);
    } else {
      // Even if more has arrived, so that other clients get their turn.
      co_await socket_.async_wait(Socket::wait_read, asio::use_awaitable);
      const std::span<char> space = decoder_.space();
      const ssize_t count = ::recv(socket_.native_handle(), space.data(), space.size(), 0);
      if (count > 0) {
        decoder_.commit(count);
      } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
        if (decoder_.holds_partial_frame()) fail(ErrorCode::invalid_argument, "the connection ended inside a frame");
        co_return;
      }
    }
  }
}

bool Connection::has_room() const {
  return held_input_bytes_ < max_queued_bytes && !outbox_is_full();
}

bool Connection::outbox_is_full() const {
  return outbox_bytes_ >= max_queued_bytes;
}

void Connection::dispatch(std::string_view frame) {
  proto::Request request;
  if (!request.ParseFromArray(frame.data(), static_cast<int>(frame.size()))) {
    fail(ErrorCode::invalid_argument, "a frame of ", frame.size(), " bytes is not a well-formed Request");
  }
  const uint64_t id = request.id();
  if (id == 0) fail(ErrorCode::invalid_argument, "a request needs an ID other than 0");

  const auto open = calls_.find(id);
  if (kind_of(request).subject.kind == Subject::Kind::open_call) {
    if (open == calls_.end()) return;
    const CallPtr call = open->second;
    return request.has_cancel() ? call->cancel() : call->deliver(std::move(request));
  }
  if (open != calls_.end()) fail(ErrorCode::invalid_argument, "call ", id, " is still open, so its ID is not free");

  // A service must see each change of identity, or later calls could run under the old one.
  if (request.has_authenticate() && (calls_.size() >= max_open_calls || frame.size() > max_request_bytes)) {
    fail(ErrorCode::invalid_argument, "`authenticate` is too large, or came with too many calls open");
  }
  // Here, so that the requests right behind it have the new identity.
  if (request.has_authenticate()) {
    peer_.key_digest = sha256(request.authenticate().key());
    peer_.scope = Scope::claimed_by(request.authenticate());
  }
  const auto call = std::make_shared<Call>(shared_from_this(), id);
  if (calls_.size() >= max_open_calls) {
    return call->finish(Error(ErrorCode::exhausted, cat("the connection has ", max_open_calls, " calls open already")));
  }
  if (frame.size() > max_request_bytes) {
    return call->finish(
        Error(ErrorCode::invalid_argument, cat("a request must fit in ", format_size(max_request_bytes))));
  }
  calls_.emplace(id, call);
  spawn(socket_.get_executor(), serve_call(service_, call, std::move(request)));
}

void Connection::release_input(size_t bytes) {
  held_input_bytes_ -= bytes;
  room_made_.notify_all();
}

bool Connection::congested() const {
  return outbox_bytes_ > stream_window_bytes;
}

void Connection::write(const proto::Reply& reply) {
  if (broken_) return;
  const bool idle = outbox_.empty();
  // Small replies share a buffer, and so a system call.
  if (idle || outbox_.back().size() >= max_data_bytes) outbox_.emplace_back();
  const size_t before = outbox_.back().size();
  append_frame(outbox_.back(), reply.SerializeAsString());
  outbox_bytes_ += outbox_.back().size() - before;
  if (idle) flush();
}

void Connection::flush() {
  while (!outbox_.empty() && !broken_) {
    const std::string_view rest = std::string_view(outbox_.front()).substr(front_sent_bytes_);
    const ssize_t count =
        retry_interrupted([&] { return ::send(socket_.native_handle(), rest.data(), rest.size(), MSG_NOSIGNAL); });
    if (count < 0 && errno == EAGAIN) return await_writable();
    if (count < 0) {
      // The reader cleans up, whichever of the two it waits for.
      broken_ = true;
      ::shutdown(socket_.native_handle(), SHUT_RDWR);
      room_made_.notify_all();
      return;
    }
    outbox_bytes_ -= count;
    front_sent_bytes_ += count;
    if (front_sent_bytes_ < outbox_.front().size()) continue;
    outbox_.pop_front();
    front_sent_bytes_ = 0;
  }
}

void Connection::await_writable() {
  socket_.async_wait(Socket::wait_write, [self = shared_from_this()](const boost::system::error_code&) {
    self->flush();
    self->room_made_.notify_all();
    if (self->congested()) return;
    // A callback may end calls.
    std::vector<std::function<void()>> callbacks;
    for (const auto& [id, call] : self->calls_) {
      if (call->on_writable_) callbacks.push_back(std::exchange(call->on_writable_, nullptr));
    }
    for (const auto& callback : callbacks) callback();
  });
}

}  // namespace forkd::daemon
