#include "forkd/fleet/gateway/node_link.h"

#include "base/units.h"

namespace forkd::fleet {
namespace {

// Beyond this in either direction, the sender is held back by its socket.
constexpr size_t link_buffer_bytes = 1 * mib;

}  // namespace

std::shared_ptr<NodeLink> NodeLink::open(const Members& members, NodePtr node) {
  auto link = std::make_shared<NodeLink>(members, std::move(node));
  spawn(members.executor(), run(link));
  return link;
}

NodeLink::NodeLink(const Members& members, NodePtr node)
    : node_(std::move(node)), stream_(members.executor(), members.identity()) {
  node_->streams.insert(&stream_);
  append_frame(outbox_, greeting_for(proto::Greeting::CALLS));
}

NodeLink::~NodeLink() {
  node_->streams.erase(&stream_);
}

Task<> NodeLink::run(std::shared_ptr<NodeLink> self) {
  try {
    co_await self->stream_.connect(self->node_->address);
  } catch (const Error& error) {
    co_return self->lose(error.what());
  }
  const std::function<Task<>(size_t)> pass = [&](size_t direction) {
    return direction == 0 ? self->write_requests() : self->read_replies();
  };
  co_await run_at_once(2, 2, pass);
}

Task<> NodeLink::write_requests() {
  try {
    while (!lost_) {
      if (outbox_.empty()) {
        co_await queued_.wait();
        continue;
      }
      const std::string bytes = std::exchange(outbox_, {});
      room_made_.notify_all();
      co_await stream_.write(bytes);
    }
  } catch (const Error& error) {
    lose(error.what());
  }
}

Task<> NodeLink::read_replies() {
  try {
    while (!lost_) {
      if (unread_bytes_ > link_buffer_bytes) {
        co_await room_made_.wait();
        continue;
      }
      const std::string_view frame = co_await stream_.read_frame();
      proto::Reply reply;
      if (!reply.ParseFromArray(frame.data(), static_cast<int>(frame.size()))) co_return lose("it broke the protocol");
      if (reply.id() == 0) co_return lose(printable(reply.error().message()));
      const auto found = calls_.find(reply.id());
      if (found == calls_.end()) continue;
      NodeCall& call = *found->second;
      if (reply.last()) call.open_ = false;
      unread_bytes_ += call.replies_.emplace_back(std::move(reply), sizeof reply + frame.size()).second;
      call.changed_.notify_all();
    }
  } catch (const Error& error) {
    lose(error.what());
  }
}

void NodeLink::queue(const proto::Request& request) {
  if (lost_) return;
  append_frame(outbox_, request.SerializeAsString());
  queued_.notify_all();
}

void NodeLink::tell(proto::Request request) {
  request.set_id(++last_id_);
  queue(request);
}

void NodeLink::close() {
  lose("the client has gone");
}

void NodeLink::lose(const std::string& reason) {
  if (lost_) return;
  lost_.emplace(cat("the gateway lost node ", printable(node_->name()), ": ", reason));
  stream_.cut();
  queued_.notify_all();
  room_made_.notify_all();
  for (const auto& [id, call] : calls_) call->changed_.notify_all();
}

NodeCall::NodeCall(std::shared_ptr<NodeLink> link, proto::Request request) : link_(std::move(link)) {
  link_->tell(std::move(request));
  id_ = link_->last_id_;
  link_->calls_[id_] = this;
}

NodeCall::~NodeCall() {
  cancel();
  link_->calls_.erase(id_);
  for (const auto& [reply, cost] : replies_) link_->unread_bytes_ -= cost;
  link_->room_made_.notify_all();
}

void NodeCall::cancel() {
  if (!std::exchange(open_, false)) return;
  proto::Request request;
  request.set_id(id_);
  request.mutable_cancel();
  link_->queue(request);
}

Task<proto::Reply> NodeCall::next() {
  while (replies_.empty()) {
    if (const std::optional<LinkLost>& lost = link_->lost_) throw LinkLost(*lost);
    co_await changed_.wait();
  }
  proto::Reply reply = std::move(replies_.front().first);
  link_->unread_bytes_ -= replies_.front().second;
  replies_.pop_front();
  link_->room_made_.notify_all();
  co_return reply;
}

Task<proto::Reply> NodeCall::whole() {
  proto::Reply reply = co_await next();
  while (!reply.last()) {
    const proto::Reply part = co_await next();
    reply.MergeFrom(part);
  }
  co_return reply;
}

Task<> NodeCall::send(proto::Request request) {
  while (open_ && !link_->lost_ && link_->outbox_.size() > link_buffer_bytes) co_await link_->room_made_.wait();
  request.set_id(id_);
  if (open_) link_->queue(request);
}

}  // namespace forkd::fleet
