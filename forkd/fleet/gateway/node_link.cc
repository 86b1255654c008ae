#include "forkd/fleet/gateway/node_link.h"

#include "base/units.h"
#include "forkd/fleet/gateway/wire_fields.h"

namespace forkd::fleet {
namespace {

// Beyond this in either direction, the sender is held back by its socket.
constexpr size_t link_buffer_bytes = 1 * mib;
// A node that takes longer to hear that a client has gone is behind with that client's input. Closing the stream
// tells it too.
constexpr std::chrono::seconds max_handover_time{2};

size_t cost_in_queue(std::string_view frame) {
  return sizeof(std::string) + frame.size();
}

}  // namespace

proto::Reply parse_reply(std::string_view frame) {
  proto::Reply reply;
  if (!reply.ParseFromArray(frame.data(), static_cast<int>(frame.size())))
    throw LinkLost("a node's reply is malformed");
  return reply;
}

std::shared_ptr<NodeLink> NodeLink::open(const Members& members, NodePtr node) {
  std::unique_ptr<TlsStream> stream = node->idle_streams.take();
  const bool connected = stream != nullptr;
  if (!connected) stream = std::make_unique<TlsStream>(members.executor(), members.identity());
  auto link = std::make_shared<NodeLink>(std::move(node), std::move(stream));
  spawn(members.executor(), run(link, connected));
  return link;
}

NodeLink::NodeLink(NodePtr node, std::unique_ptr<TlsStream> stream)
    : node_(std::move(node)), stream_(std::move(stream)) {
  node_->streams.insert(stream_.get());
}

NodeLink::~NodeLink() {
  node_->streams.erase(stream_.get());
}

Task<> NodeLink::run(std::shared_ptr<NodeLink> self, bool connected) {
  Node& node = *self->node_;
  TlsStream& stream = *self->stream_;
  try {
    if (!connected) {
      co_await stream.connect(node.address);
      co_await stream.write_frame(greeting_for(proto::Greeting::CALLS));
    }
  } catch (const Error& error) {
    co_return self->lose(error.what());
  }
  const std::function<Task<>(size_t)> pass = [&](size_t direction) {
    return direction == 0 ? self->write_requests() : self->read_replies();
  };
  co_await run_at_once(2, 2, pass);
  // Each failure cuts the stream, so one that is open has had the node's confirmation.
  if (stream.is_closed() || !node.up) co_return stream.cut();
  stream.cut_at(Clock::time_point::max());
  stream.shrink_buffer();
  node.streams.erase(&stream);
  node.idle_streams.put(std::move(self->stream_), Clock::now());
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
      co_await stream_->write(bytes);
    }
    // If the link was closed during the handshake, the end of that has lifted the deadline.
    stream_->cut_at(Clock::now() + max_handover_time);
    // An empty frame says that the client has gone, and the node confirms that with another.
    co_await stream_->write_frame(std::string());
  } catch (const Error& error) {
    lose(error.what());
  }
}

Task<> NodeLink::read_replies() {
  try {
    for (;;) {
      while (unread_bytes_ > link_buffer_bytes && !lost_) co_await room_made_.wait();
      const std::string_view frame = co_await stream_->read_frame();
      if (!lost_) {
        deliver(frame);
      } else if (frame.empty()) {
        co_return;
      }
    }
  } catch (const Error& error) {
    lose(error.what());
  }
}

void NodeLink::deliver(std::string_view frame) {
  uint64_t id = 0;
  bool last = false;
  for (WireReader fields(frame); const auto field = fields.next();) {
    if (field->number == proto::Reply::kIdFieldNumber) id = field->integer;
    if (field->number == proto::Reply::kLastFieldNumber) last = field->integer != 0;
  }
  if (id == 0) fail(ErrorCode::unavailable, printable(parse_reply(frame).error().message()));
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  NodeCall& call = *found->second;
  if (last) call.open_ = false;
  unread_bytes_ += cost_in_queue(call.frames_.emplace_back(frame));
  call.changed_.notify_all();
}

void NodeLink::queue(const proto::Request& request) {
  if (lost_) return;
  append_frame(outbox_, request.SerializeAsString());
  queued_.notify_all();
}

void NodeLink::send_ignoring_replies(proto::Request request) {
  request.set_id(++last_id_);
  queue(request);
}

void NodeLink::close() {
  if (lost_) return;
  fail_calls("the client has gone");
  stream_->cut_at(Clock::now() + max_handover_time);
}

void NodeLink::lose(const std::string& reason) {
  fail_calls(reason);
  stream_->cut();
}

void NodeLink::fail_calls(const std::string& reason) {
  if (lost_) return;
  lost_.emplace(cat("the gateway lost node ", printable(node_->name()), ": ", reason));
  queued_.notify_all();
  room_made_.notify_all();
  for (const auto& [id, call] : calls_) call->changed_.notify_all();
}

NodeCall::NodeCall(std::shared_ptr<NodeLink> link, proto::Request request) : link_(std::move(link)) {
  link_->send_ignoring_replies(std::move(request));
  id_ = link_->last_id_;
  link_->calls_[id_] = this;
}

NodeCall::~NodeCall() {
  cancel();
  link_->calls_.erase(id_);
  for (const std::string& frame : frames_) link_->unread_bytes_ -= cost_in_queue(frame);
  link_->room_made_.notify_all();
}

void NodeCall::cancel() {
  if (!std::exchange(open_, false)) return;
  proto::Request request;
  request.set_id(id_);
  request.mutable_cancel();
  link_->queue(request);
}

Task<std::string> NodeCall::next_frame() {
  while (frames_.empty()) {
    if (const std::optional<LinkLost>& lost = link_->lost_) throw LinkLost(*lost);
    co_await changed_.wait();
  }
  std::string frame = std::move(frames_.front());
  frames_.pop_front();
  link_->unread_bytes_ -= cost_in_queue(frame);
  link_->room_made_.notify_all();
  co_return frame;
}

Task<proto::Reply> NodeCall::next() {
  const std::string frame = co_await next_frame();
  try {
    co_return parse_reply(frame);
  } catch (const LinkLost& error) {
    // Nobody knows what the call has done, so what is tied to the link must end with it.
    if (!link_->lost_) link_->lose(error.what());
    throw;
  }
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
