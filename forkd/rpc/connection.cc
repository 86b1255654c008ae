#include "forkd/rpc/connection.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <boost/asio/use_awaitable.hpp>

#include "forkd/rpc/call_table.h"
#include "forkd/rpc/calls_on_loop.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"

namespace forkd::daemon {
namespace {

// Of requests that wait for their call, and of replies that wait for the client. Beyond it, nothing more is read.
constexpr size_t max_queued_bytes = 2 * max_frame_bytes;
// Of one that opens a call.
constexpr size_t max_request_bytes = 256 * kib;

// A client that sends many at once lets the others in after so many.
constexpr size_t frames_per_turn = 8;

size_t queue_cost(const proto::Request& request) {
  return sizeof request + request.ByteSizeLong();
}

Task<> run_counted(std::shared_ptr<Connection> connection, std::atomic<size_t>& of_user, std::atomic<size_t>& of_loop) {
  co_await Connection::run(std::move(connection), of_user);
  --of_loop;
}

Task<> serve_call(Service& service, CallPtr call, proto::Request request) {
  ++calls_on_this_loop();
  const OnExit served([] { --calls_on_this_loop(); });
  try {
    co_await service.serve(call, std::move(request));
  } catch (const std::exception& error) {
    const bool internal = to_proto(error).code() == proto::Error::INTERNAL;
    spdlog::log(internal ? spdlog::level::err : spdlog::level::debug, "a call failed: {}", printable(error.what()));
    call->finish(error);
  }
}

}  // namespace

Task<> accept_connections(Fd listener, Service& service, std::vector<Executor> loops) {
  const Executor executor = co_await asio::this_coro::executor;
  if (loops.empty()) loops.push_back(executor);
  set_nonblocking(listener.get());
  asio::posix::stream_descriptor socket(executor, listener.release());
  std::map<uid_t, std::atomic<size_t>> counts_by_user;
  std::vector<std::atomic<size_t>> counts_by_loop(loops.size());
  for (uint64_t number = 1;; ++number) {
    co_await socket.async_wait(asio::posix::stream_descriptor::wait_read, asio::use_awaitable);
    try {
      Fd client(::accept4(socket.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!client && (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR)) continue;
      check(client.get(), "accept a client");
      ucred peer{};
      socklen_t size = sizeof peer;
      check(::getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a client");
      const auto fewest = std::ranges::min_element(counts_by_loop, {}, [](const auto& count) { return count.load(); });
      const Executor& loop = loops[fewest - counts_by_loop.begin()];
      auto connection = std::make_shared<Connection>(loop, std::move(client), number, peer.uid, service);
      ++*fewest;
      spawn(loop, run_counted(std::move(connection), counts_by_user[peer.uid], *fewest));
      continue;
    } catch (const std::exception& error) {
      spdlog::warn("{}", error.what());
    }
    // The client stays in the socket's queue until a descriptor is free.
    co_await sleep_for(std::chrono::seconds(1));
  }
}

Task<> Connection::run(std::shared_ptr<Connection> self, std::atomic<size_t>& open_count) {
  try {
    const uid_t uid = self->peer_.uid;
    if (++open_count > max_connections_per_user && uid != 0 && uid != ::geteuid()) {
      fail(ErrorCode::exhausted, "user ", uid, " has ", max_connections_per_user, " connections open already");
    }
    co_await self->read_frames();
  } catch (const std::exception& error) {
    spdlog::debug("closing a connection: {}", error.what());
    self->refuse(0, error);
  }
  --open_count;
  self->broken_ = true;
  self->socket_.close();
  self->awaiting_room_.clear();
  for (const auto& entry : std::exchange(self->calls_, {})) {
    dispatch_to(entry.second->loop(), [call = entry.second] { call->cancel(); });
  }
  for (const Executor& loop : self->serving_loops_) {
    dispatch_to(loop, [self] { self->service_.disconnected(self->number_); });
  }
}

Task<> Connection::read_frames() {
  size_t frames = 0;
  while (!broken_) {
    if (!has_room()) {
      // Nothing is read meanwhile, so the end of the input would not show that the client has gone.
      const bool woken = co_await room_made_.wait(Clock::now() + std::chrono::seconds(1));
      if (pollfd gone{.fd = socket_.native_handle()}; !woken && ::poll(&gone, 1, 0) > 0) co_return;
    } else if (const auto frame = decoder_.next()) {
      dispatch(*frame);
      if (++frames % frames_per_turn == 0) co_await yield_to_others();
    } else {
      frames = 0;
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
  return unsent_bytes_ >= max_queued_bytes;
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
    if (open != calls_.end()) continue_call(CallPtr(open->second), std::move(request));
    return;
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
  if (calls_.size() >= max_open_calls) {
    return refuse(id, Error(ErrorCode::exhausted, cat("the connection has ", max_open_calls, " calls open already")));
  }
  if (frame.size() > max_request_bytes) {
    return refuse(id,
                  Error(ErrorCode::invalid_argument, cat("a request must fit in ", format_size(max_request_bytes))));
  }
  const Executor loop = service_.place(peer_, request, calls_.empty()).value_or(loop_);
  if (std::ranges::count(serving_loops_, loop) == 0) serving_loops_.push_back(loop);
  const CallPtr call = calls_[id] = std::make_shared<Call>(shared_from_this(), id, loop);
  spawn(loop, serve_call(service_, call, std::move(request)));
}

void Connection::continue_call(const CallPtr& call, proto::Request request) {
  if (request.has_cancel()) return dispatch_to(call->loop(), [call] { call->cancel(); });
  held_input_bytes_ += queue_cost(request);
  dispatch_to(call->loop(), [call, request = std::move(request)]() mutable { call->deliver(std::move(request)); });
}

void Connection::refuse(uint64_t call_id, const std::exception& error) {
  proto::Reply reply;
  reply.set_id(call_id);
  reply.set_last(true);
  *reply.mutable_error() = to_proto(error);
  write(reply);
}

void Connection::release_input(const proto::Request& request) {
  dispatch_to(loop_, [self = shared_from_this(), bytes = queue_cost(request)] {
    self->held_input_bytes_ -= bytes;
    self->room_made_.notify_all();
  });
}

bool Connection::congested() const {
  return unsent_bytes_ > stream_window_bytes;
}

void Connection::tell_when_writable(CallPtr call) {
  dispatch_to(loop_, [self = shared_from_this(), call = std::move(call)] {
    if (self->broken_) return;
    self->awaiting_room_.insert(call);
    self->note_room();
  });
}

void Connection::write(const proto::Reply& reply) {
  std::string frame;
  append_frame(frame, reply.SerializeAsString());
  unsent_bytes_ += frame.size();
  const uint64_t ended_id = reply.last() ? reply.id() : 0;
  dispatch_to(loop_, [self = shared_from_this(), frame = std::move(frame), ended_id]() mutable {
    self->enqueue(std::move(frame));
    if (const auto ended = self->calls_.extract(ended_id)) self->awaiting_room_.erase(ended.mapped());
  });
}

void Connection::enqueue(std::string frame) {
  if (broken_) return;
  const bool idle = outbox_.empty();
  // Small replies share a buffer, and so a system call.
  if (idle || outbox_.back().size() >= max_data_bytes) {
    outbox_.push_back(std::move(frame));
  } else {
    outbox_.back() += frame;
  }
  if (idle) flush();
}

void Connection::flush() {
  while (!outbox_.empty() && !broken_) {
    const std::string_view rest = std::string_view(outbox_.front()).substr(front_sent_bytes_);
    const ssize_t count =
        retry_interrupted([&] { return ::send(socket_.native_handle(), rest.data(), rest.size(), MSG_NOSIGNAL); });
    if (count < 0 && errno == EAGAIN) {
      socket_.async_wait(Socket::wait_write,
                         [self = shared_from_this()](const boost::system::error_code&) { self->flush(); });
      break;
    }
    if (count < 0) {
      // The reader cleans up, whichever of the two it waits for.
      broken_ = true;
      ::shutdown(socket_.native_handle(), SHUT_RDWR);
      break;
    }
    unsent_bytes_ -= count;
    front_sent_bytes_ += count;
    if (front_sent_bytes_ < outbox_.front().size()) continue;
    outbox_.pop_front();
    front_sent_bytes_ = 0;
  }
  note_room();
}

void Connection::note_room() {
  room_made_.notify_all();
  if (congested()) return;
  // Always queued, since the call may be in the middle of sending.
  for (const CallPtr& call : std::exchange(awaiting_room_, {}))
    post_to(call->loop(), [call] { call->note_writable(); });
}

}  // namespace forkd::daemon
