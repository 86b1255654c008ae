#pragma once

#include "base/fd.h"
#include "base/memory_gauge.h"
#include "proto/vmm.pb.h"
#include "vmm/jail/seccomp.h"
#include "vmm/kvm/kvm.h"

namespace forkd::vmm {

// What a shell inherits from the zygote.
struct Inheritance {
  Kvm kvm;
  Fd userfaultfd_device;
  SeccompFilter filter;
  bool own_cores = false;
  MemoryGauge memory{std::vector<std::string>()};
};

// The descriptors of SpawnShell.
struct ShellDescriptors {
  Fd control;
  Fd agent;
  Fd disk_writes;
  Fd daemon_control;
  Fd daemon_agent;
};

// The life of a newly forked process: builds an empty VM, closes the jail, and serves the control socket.
[[noreturn]] void run_shell(Inheritance& inheritance, const proto::SpawnShell& request, ShellDescriptors descriptors);

// Tells the daemon why a shell has ended, or could not begin.
void send_stopped(int control, const std::exception& reason, std::string console = {});

}  // namespace forkd::vmm
