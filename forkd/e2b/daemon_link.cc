#include "forkd/e2b/daemon_link.h"

#include "proto/errors.h"

namespace forkd::http {

Task<std::string> Link::authenticate(const proto::AuthenticateRequest& credential) {
  proto::Request request;
  *request.mutable_authenticate() = credential;
  co_await open(request);
  // After a wrong key this is refused too, so one round trip serves both.
  request.mutable_status();
  const proto::Reply reply = co_await call(request);
  co_return reply.status().tenant();
}

Task<> Link::open(proto::Request request) {
  ++call_;
  return send(std::move(request));
}

Task<> Link::send(proto::Request request) {
  request.set_id(call_);
  std::string frame;
  append_frame(frame, request.SerializeAsString());
  co_await socket_.write(frame);
}

Task<std::optional<proto::Reply>> Link::next_by(Clock::time_point deadline) {
  for (;;) {
    while (const auto frame = decoder_.next()) {
      proto::Reply reply;
      if (!reply.ParseFromArray(frame->data(), static_cast<int>(frame->size()))) {
        fail(ErrorCode::internal, "the daemon sent a malformed reply");
      }
      if (reply.id() != call_ && reply.id() != 0) continue;
      if (!reply.has_error()) co_return reply;
      const proto::Error& error = reply.error();
      if (error.resource().empty()) throw from_proto(error);
      throw Refusal(error.resource(), error.message(), std::chrono::milliseconds(error.retry_after_ms()));
    }
    const std::optional<std::string> bytes = co_await socket_.read(deadline);
    if (!bytes) co_return std::nullopt;
    if (bytes->empty()) fail(ErrorCode::unavailable, "the daemon closed the connection");
    for (size_t taken = 0; taken < bytes->size();) {
      const std::span<char> space = decoder_.space();
      const size_t count = bytes->copy(space.data(), space.size(), taken);
      decoder_.commit(count);
      taken += count;
    }
  }
}

Task<proto::Reply> Link::next() {
  std::optional<proto::Reply> reply = co_await next_by(Clock::time_point::max());
  co_return std::move(reply.value());
}

Task<proto::Reply> Link::next_within(Clock::duration limit) {
  std::optional<proto::Reply> reply = co_await next_by(Clock::now() + limit);
  if (!reply) fail(ErrorCode::timeout, "the sandbox has stopped taking input");
  co_return std::move(*reply);
}

Task<proto::Reply> Link::call(proto::Request request) {
  co_await open(std::move(request));
  proto::Reply reply = co_await next();
  while (!reply.last()) {
    const proto::Reply part = co_await next();
    reply.MergeFrom(part);
  }
  co_return reply;
}

Task<proto::Sandbox> Link::inspect(std::string id) {
  proto::Request request;
  request.mutable_inspect()->set_id(id);
  proto::Reply reply = co_await call(request);
  if (reply.sandbox().state() == proto::Sandbox::ENDED) {
    fail(ErrorCode::not_found, "sandbox ", id, " has ended: ", reply.sandbox().end_reason());
  }
  co_return std::move(*reply.mutable_sandbox());
}

bool seems_running(const proto::Sandbox& sandbox) {
  return sandbox.state() == proto::Sandbox::RUNNING || sandbox.cause() == proto::Sandbox::MEMORY ||
         sandbox.cause() == proto::Sandbox::DAEMON;
}

}  // namespace forkd::http
