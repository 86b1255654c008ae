#pragma once

#include "vmm/guest_memory.h"
#include "vmm/kvm/vcpu.h"

namespace forkd::vmm {

// Points the boot vCPU at a loaded kernel, in 64-bit mode with the first 4 GiB identity-mapped.
void enter_long_mode(const GuestMemory& memory, Vcpu& vcpu, GuestAddress entry);
// The part of that which touches no memory.
void set_long_mode_registers(Vcpu& vcpu, GuestAddress entry);

}  // namespace forkd::vmm
