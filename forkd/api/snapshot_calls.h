#pragma once

#include "forkd/api/call_context.h"
#include "forkd/snapshots/service.h"

namespace forkd::daemon {

// The calls about snapshots and their warm pools.
struct SnapshotCalls {
  Task<> tag(const CallContext& context) const;
  Task<> list(const CallContext& context) const;
  Task<> inspect(const CallContext& context) const;
  Task<> verify(const CallContext& context) const;
  Task<> rollback(const CallContext& context) const;
  Task<> remove(const CallContext& context) const;
  Task<> collect_garbage(const CallContext& context) const;
  Task<> remove_pool(const CallContext& context) const;
  Task<> set_pool(const CallContext& context) const;
  void list_pools(const CallContext& context) const;

  SnapshotService& service;
  pool::WarmPools& pools;
  // As in CreationCalls.
  std::function<Task<>(const Tenant&, std::string name)> ensure_snapshot;
};

}  // namespace forkd::daemon
