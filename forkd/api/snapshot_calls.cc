#include "forkd/api/snapshot_calls.h"

namespace forkd::daemon {

Task<> SnapshotCalls::tag(const CallContext& context) const {
  const pool::SnapshotPtr tagged = co_await service.resolve(context.caller, context.request.tag_snapshot().snapshot());
  proto::Snapshot snapshot = co_await service.publish(context.caller, tagged, context.request.tag_snapshot().name());
  context.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SnapshotCalls::list(const CallContext& context) const {
  proto::SnapshotList snapshots = co_await service.list(context.caller, context.request.list_snapshots());
  context.answer(&proto::Reply::mutable_snapshots, std::move(snapshots));
}

Task<> SnapshotCalls::inspect(const CallContext& context) const {
  proto::Snapshot snapshot =
      co_await service.look_up(*context.call, context.caller, context.request.inspect_snapshot().name());
  context.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SnapshotCalls::verify(const CallContext& context) const {
  co_await service.verify(context.caller, context.request.verify_snapshot().name());
  context.done();
}

Task<> SnapshotCalls::rollback(const CallContext& context) const {
  proto::Snapshot snapshot = co_await service.rollback(context.caller, context.request.rollback_snapshot().name());
  context.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SnapshotCalls::remove(const CallContext& context) const {
  co_await service.remove(context.caller, context.request.remove_snapshot().name());
  context.done();
}

Task<> SnapshotCalls::collect_garbage(const CallContext& context) const {
  proto::Collected collected = co_await service.collect_garbage();
  context.answer(&proto::Reply::mutable_collected, std::move(collected));
}

Task<> SnapshotCalls::remove_pool(const CallContext& context) const {
  co_await pools.remove(context.request.remove_pool().name());
  context.done();
}

Task<> SnapshotCalls::set_pool(const CallContext& context) const {
  if (ensure_snapshot) co_await ensure_snapshot(context.caller, context.request.set_pool().snapshot());
  proto::Pool pool = co_await pools.set(context.request.set_pool());
  context.answer(&proto::Reply::mutable_pool, std::move(pool));
}

void SnapshotCalls::list_pools(const CallContext& context) const {
  const Tenant& caller = context.caller;
  const proto::PoolList all = caller.admin ? pools.list() : pools.list(caller.sharing_group);
  proto::PoolList visible;
  for (const proto::Pool& pool : all.pools()) {
    if (snapshot::is_snapshot_id(pool.snapshot()) ? caller.admin : can_see_name(caller, pool.snapshot())) {
      *visible.add_pools() = pool;
    }
  }
  context.answer(&proto::Reply::mutable_pools, std::move(visible));
}

}  // namespace forkd::daemon
