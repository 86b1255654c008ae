#pragma once

#include <optional>
#include <span>

#include "base/child.h"
#include "proto/vmm.pb.h"

namespace forkd::pool {

// The forkd-vmm process from which all shells are forked. It is started again if it dies; its shells live on.
class Zygote {
 public:
  // Throws if this host's KVM cannot be used.
  Zygote() { start(); }

  const proto::ZygoteReady& host() const { return host_; }

  // The descriptors are those of proto::SpawnShell.
  void spawn_shell(const proto::Shape& shape, std::span<const int> descriptors);

 private:
  void start();

  Fd socket_;
  std::optional<Child> process_;
  proto::ZygoteReady host_;
};

}  // namespace forkd::pool
