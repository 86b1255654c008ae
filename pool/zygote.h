#pragma once

#include <optional>

#include "base/child.h"
#include "pool/cgroups.h"
#include "proto/vmm.pb.h"

namespace forkd::pool {

// The daemon's side of a shell that has been asked for, and has yet to say that it is ready.
struct SpawnedShell {
  Fd control;
  Fd agent;
  Fd disk_writes;
  std::unique_ptr<VmCgroup> cgroup;
  proto::VmRecord record;  // The process itself is not known yet.
};

// A forkd-vmm process from which shells are forked. It is started again if it dies, which takes its shells and parked
// VMs with it, but no sandbox. Its calls block, so none belongs on an event loop.
class Zygote {
 public:
  // Throws if this host's KVM cannot be used. With `own_cores`, which needs core scheduling, no VM shares a core.
  Zygote(Cgroups& cgroups, bool own_cores) : cgroups_(cgroups), own_cores_(own_cores) { start(); }

  const proto::ZygoteReady& host() const { return host_; }

  // The shell's disk writes go to an unnamed file in `disk_folder`.
  SpawnedShell spawn_shell(const proto::SpawnShell& request, const std::string& disk_folder);

  // It then ends, and with it every VM that was not told to Keep. It is not started again.
  void dismiss() { socket_.reset(); }
  void wait_for_end();

 private:
  void start();

  Cgroups& cgroups_;
  bool own_cores_;
  Fd socket_;
  std::optional<Child> process_;
  proto::ZygoteReady host_;
};

}  // namespace forkd::pool
