#include "forkd/rpc/list_parts.h"

#include "base/frame.h"

namespace forkd::daemon {
namespace {

// Sends all but the last part, which it leaves in `reply`. `items_of` gives a reply's list.
template <typename ItemsOf>
void send_leading_parts(Call& call, proto::Reply& reply, ItemsOf items_of) {
  proto::Reply whole = std::exchange(reply, {});
  size_t bytes = 0;
  for (auto& item : *items_of(whole)) {
    if (bytes > max_frame_bytes / 2) {
      call.send(std::exchange(reply, {}));
      bytes = 0;
    }
    bytes += item.ByteSizeLong();
    *items_of(reply)->Add() = std::move(item);
  }
}

}  // namespace

void finish_in_parts(Call& call, proto::Reply reply) {
  // For the call's ID and `last`.
  constexpr size_t heading_bytes = 32;
  const bool is_list = reply.has_sandboxes() || reply.has_snapshots() || reply.has_volumes();
  if (!is_list || reply.ByteSizeLong() + heading_bytes <= max_frame_bytes) return call.finish(std::move(reply));
  const bool more = reply.sandboxes().more() || reply.snapshots().more();
  if (reply.has_sandboxes()) {
    send_leading_parts(call, reply, [](proto::Reply& part) { return part.mutable_sandboxes()->mutable_sandboxes(); });
    reply.mutable_sandboxes()->set_more(more);
  } else if (reply.has_snapshots()) {
    send_leading_parts(call, reply, [](proto::Reply& part) { return part.mutable_snapshots()->mutable_snapshots(); });
    reply.mutable_snapshots()->set_more(more);
  } else {
    send_leading_parts(call, reply, [](proto::Reply& part) { return part.mutable_volumes()->mutable_volumes(); });
  }
  call.finish(std::move(reply));
}

}  // namespace forkd::daemon
