#include "client/open_call.h"

#include "base/error.h"

namespace forkd::client {

OpenCall::~OpenCall() {
  try {
    if (!ended_) connection_.abandon(id_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The connection is broken, which ends the call too, and its next use will say so.
  }
}

void OpenCall::send(proto::Request request) {
  request.set_id(id_);
  connection_.send(request);
}

void OpenCall::upload(proto::Request request) {
  connection_.read_available();
  if (const auto early = connection_.take(id_)) {
    accept(*early);
    fail(ErrorCode::internal, "the daemon answered before all was sent");
  }
  send(std::move(request));
}

proto::Reply OpenCall::receive() {
  proto::Reply reply = connection_.receive(id_);
  accept(reply);
  return reply;
}

proto::Reply OpenCall::receive_whole() {
  proto::Reply whole = receive();
  while (!ended_) whole.MergeFrom(receive());
  return whole;
}

void OpenCall::accept(const proto::Reply& reply) {
  ended_ = reply.last();
  throw_if_error(reply);
}

}  // namespace forkd::client
