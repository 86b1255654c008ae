#pragma once

#include "forkd/api/ask.h"
#include "forkd/snapshots/service.h"

namespace forkd::daemon {

// The calls about snapshots and their warm pools.
struct SnapshotCalls {
  Task<> tag(const Ask& ask) const;
  Task<> list(const Ask& ask) const;
  Task<> inspect(const Ask& ask) const;
  Task<> verify(const Ask& ask) const;
  Task<> rollback(const Ask& ask) const;
  Task<> remove(const Ask& ask) const;
  Task<> collect_garbage(const Ask& ask) const;
  Task<> remove_pool(const Ask& ask) const;
  Task<> set_pool(const Ask& ask) const;
  void list_pools(const Ask& ask) const;

  SnapshotService& service;
  pool::WarmPools& pools;
  // As in CreationCalls.
  std::function<Task<>(const Tenant&, std::string name)> ensure_snapshot;
};

}  // namespace forkd::daemon
