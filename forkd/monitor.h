#pragma once

#include "forkd/lifecycle.h"

namespace forkd::daemon {

// Measures the host and its sandboxes for the gate, and sheds load when memory or disk runs short.
class Monitor {
 public:
  // The gate has its first reading when this returns.
  Monitor(Host& host, SandboxTable& table, Lifecycle& lifecycle);

 private:
  Task<> watch_host();
  Task<> tidy_up();
  void read_host();
  Task<> measure_sandboxes();
  Task<> relieve_memory();
  Task<> drop_spares();
  Task<> pause_idle(SandboxPtr sandbox);
  Task<> kill(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason);
  pool::Shortage shortage() const;

  Host& host_;
  SandboxTable& table_;
  Lifecycle& lifecycle_;
  Workers own_worker_{1};  // The others may all be writing snapshots.
  Clock::time_point last_measured_;
  bool pausing_ = false;
};

}  // namespace forkd::daemon
