#include "forkd/api/snapshot_calls.h"

namespace forkd::daemon {

Task<> SnapshotCalls::tag(const Ask& ask) const {
  const pool::SnapshotPtr tagged = co_await service.resolve(ask.caller, ask.request.tag_snapshot().snapshot());
  proto::Snapshot snapshot = co_await service.publish(ask.caller, tagged, ask.request.tag_snapshot().name());
  ask.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SnapshotCalls::list(const Ask& ask) const {
  proto::SnapshotList snapshots = co_await service.list(ask.caller, ask.request.list_snapshots());
  ask.answer(&proto::Reply::mutable_snapshots, std::move(snapshots));
}

Task<> SnapshotCalls::inspect(const Ask& ask) const {
  proto::Snapshot snapshot = co_await service.look_up(*ask.call, ask.caller, ask.request.inspect_snapshot().name());
  ask.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SnapshotCalls::verify(const Ask& ask) const {
  co_await service.verify(ask.caller, ask.request.verify_snapshot().name());
  ask.done();
}

Task<> SnapshotCalls::rollback(const Ask& ask) const {
  proto::Snapshot snapshot = co_await service.rollback(ask.caller, ask.request.rollback_snapshot().name());
  ask.answer(&proto::Reply::mutable_snapshot, std::move(snapshot));
}

Task<> SnapshotCalls::remove(const Ask& ask) const {
  co_await service.remove(ask.caller, ask.request.remove_snapshot().name());
  ask.done();
}

Task<> SnapshotCalls::collect_garbage(const Ask& ask) const {
  proto::Collected collected = co_await service.collect_garbage();
  ask.answer(&proto::Reply::mutable_collected, std::move(collected));
}

Task<> SnapshotCalls::remove_pool(const Ask& ask) const {
  co_await pools.remove(ask.request.remove_pool().name());
  ask.done();
}

Task<> SnapshotCalls::set_pool(const Ask& ask) const {
  if (ensure_snapshot) co_await ensure_snapshot(ask.caller, ask.request.set_pool().snapshot());
  proto::Pool pool = co_await pools.set(ask.request.set_pool());
  ask.answer(&proto::Reply::mutable_pool, std::move(pool));
}

void SnapshotCalls::list_pools(const Ask& ask) const {
  const Tenant& caller = ask.caller;
  const proto::PoolList all = caller.admin ? pools.list() : pools.list(caller.sharing_group);
  proto::PoolList visible;
  for (const proto::Pool& pool : all.pools()) {
    if (snapshot::is_snapshot_id(pool.snapshot()) ? caller.admin : can_see_name(caller, pool.snapshot())) {
      *visible.add_pools() = pool;
    }
  }
  ask.answer(&proto::Reply::mutable_pools, std::move(visible));
}

}  // namespace forkd::daemon
