#pragma once

#include <set>

#include "base/async/workers.h"
#include "forkd/sandbox/lifecycle.h"

namespace forkd::daemon {

// Frees memory when the host runs short: spares go first, then sandboxes are paused. One is ended only if the shortage
// is severe, and none of its tenant's can be paused.
class MemoryRelief {
 public:
  // `worker` must not be one that writes snapshots.
  MemoryRelief(Host& host, SandboxTable& table, Lifecycle& lifecycle, Workers& worker)
      : host_(host), table_(table), lifecycle_(lifecycle), worker_(worker) {}

  // Takes the next step, if the gate's reading calls for one. Call it straight after each reading.
  Task<> act();
  // Drops the caches that no VM uses.
  Task<> drop_caches();

 private:
  void drop_parked_vms();
  void pause_largest_idle();
  void evict_next();
  Task<> pause_idle(SandboxPtr sandbox);
  Task<> evict(SandboxPtr sandbox);
  Task<> until_freed(int pidfd);

  Host& host_;
  SandboxTable& table_;
  Lifecycle& lifecycle_;
  Workers& worker_;
  bool pausing_idle_ = false;
  std::map<SandboxPtr, uint64_t> leaving_;  // With what each holds, until that is free.
  int64_t free_before_evictions_ = 0;       // When the first of those began to leave.
  std::set<std::string> unpausable_;        // In this shortage.
};

}  // namespace forkd::daemon
