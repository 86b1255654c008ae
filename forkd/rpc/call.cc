#include "forkd/rpc/call.h"

#include "forkd/rpc/connection.h"
#include "proto/errors.h"

namespace forkd::daemon {

Call::Call(std::shared_ptr<Connection> connection, uint64_t id, Executor loop)
    : connection_(std::move(connection)), id_(id), peer_(connection_->peer()), loop_(std::move(loop)) {}

void Call::throw_if_ended() const {
  if (ended_) fail(ErrorCode::cancelled, "the call was cancelled");
}

bool Call::far_behind() const {
  return connection_->outbox_is_full();
}

uint64_t Call::connection_number() const {
  return connection_->number();
}

void Call::send(proto::Reply reply) {
  if (ended_) return;
  reply.set_id(id_);
  connection_->write(reply);
  if (watcher_) watcher_->on_reply(reply);
}

void Call::finish(proto::Reply reply) {
  // The connection lets go of the call with its last reply.
  const CallPtr self = weak_from_this().lock();
  reply.set_last(true);
  send(std::move(reply));
  end();
}

void Call::finish(const std::exception& error) {
  proto::Reply reply;
  *reply.mutable_error() = to_proto(error);
  finish(std::move(reply));
}

Task<std::optional<proto::Request>> Call::next() {
  while (!ended_ && inbox_.empty()) co_await changed_.wait();
  if (ended_) co_return std::nullopt;
  proto::Request request = std::move(inbox_.front());
  inbox_.pop_front();
  connection_->release_input(request);
  if (watcher_) watcher_->on_request(request);
  co_return request;
}

Task<bool> Call::ends_by(Clock::time_point deadline) {
  while (!ended_ && Clock::now() < deadline) co_await changed_.wait(deadline);
  co_return ended_;
}

bool Call::congested() const {
  return connection_->congested();
}

void Call::when_writable(std::function<void()> callback) {
  if (ended_) return;
  if (!congested()) return callback();
  if (!std::exchange(on_writable_, std::move(callback))) connection_->tell_when_writable(shared_from_this());
}

Task<> Call::until_writable() {
  while (!ended_ && congested()) {
    // The connection's loop may have sent it all just now.
    const auto writable = std::make_shared<bool>(false);
    when_writable([self = shared_from_this(), writable] {
      *writable = true;
      self->changed_.notify_all();
    });
    if (!*writable) co_await changed_.wait();
  }
}

void Call::note_writable() {
  if (const auto callback = std::exchange(on_writable_, nullptr)) callback();
}

void Call::deliver(proto::Request request) {
  if (ended_) return connection_->release_input(request);
  inbox_.push_back(std::move(request));
  changed_.notify_all();
}

void Call::cancel() {
  const auto callback = std::exchange(on_cancel_, nullptr);
  finish(Error(ErrorCode::cancelled, "the call was cancelled"));
  if (callback) callback();
}

void Call::end() {
  if (std::exchange(ended_, true)) return;
  for (const auto& request : std::exchange(inbox_, {})) connection_->release_input(request);
  on_writable_ = on_cancel_ = nullptr;
  changed_.notify_all();
  watcher_.reset();
}

}  // namespace forkd::daemon
