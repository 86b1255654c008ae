#pragma once

#include <optional>
#include <span>

#include "base/child.h"
#include "pool/cgroups.h"
#include "proto/vmm.pb.h"

namespace forkd::pool {

// The forkd-vmm process from which all shells are forked. It is started again if it dies, which takes
// shells and parked VMs with it, but no sandbox.
class Zygote {
 public:
  // Throws if this host's KVM cannot be used. With `own_cores`, which needs core scheduling, no VM shares a core.
  explicit Zygote(const Cgroups& cgroups, bool own_cores = false) : cgroups_(cgroups), own_cores_(own_cores) {
    start();
  }

  const proto::ZygoteReady& host() const { return host_; }

  // The descriptors are those of proto::SpawnShell.
  void spawn_shell(const proto::SpawnShell& request, std::span<const int> descriptors);

  // Returns once it has ended, and with it every VM that was not told to Keep. It is not started again.
  void stop();

 private:
  void start();

  const Cgroups& cgroups_;
  bool own_cores_;
  Fd socket_;
  std::optional<Child> process_;
  proto::ZygoteReady host_;
};

}  // namespace forkd::pool
