#pragma once

#include "base/async/workers.h"
#include "forkd/sandbox/memory_relief.h"

namespace forkd::daemon {

// Measures the host and its sandboxes, for the gate and for what has to be done when memory or disk runs short.
class Monitor {
 public:
  // The gate has its first reading when this returns.
  Monitor(Host& host, SandboxTable& table, Lifecycle& lifecycle);

 private:
  Task<> watch_host();
  Task<> tidy_up();
  void read_host();
  bool measuring_is_due() const;
  Task<> measure_sandboxes();

  Host& host_;
  SandboxTable& table_;
  Workers own_worker_{1};  // The others may all be writing snapshots.
  MemoryRelief memory_relief_;
  Clock::time_point last_measured_;
  uint64_t disk_free_when_measured_ = UINT64_MAX;
  bool lacks_descriptors_ = false;
};

}  // namespace forkd::daemon
