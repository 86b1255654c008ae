#pragma once

#include "base/fd.h"
#include "proto/machine.pb.h"
#include "vmm/guest_memory.h"
#include "vmm/kvm/kvm.h"

namespace forkd::vmm {

// A KVM VM with its memory slots and interrupt controllers.
class Vm {
 public:
  Vm(const Kvm& kvm, const GuestMemory& memory);

  int fd() const { return fd_.get(); }

  // Raises an edge. Unlike with an irqfd, the interrupt is part of KVM's state by the time this returns.
  void interrupt(uint32_t gsi) const;

  void save_irqchips(proto::MachineState& state) const;
  void restore_irqchips(const proto::MachineState& state) const;

 private:
  Fd fd_;
};

}  // namespace forkd::vmm
