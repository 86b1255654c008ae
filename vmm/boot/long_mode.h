#pragma once

#include "vmm/guest_memory.h"
#include "vmm/kvm/vcpu.h"

namespace forkd::vmm {

// Points the boot vCPU at a loaded kernel, in 64-bit mode with the first 4 GiB identity-mapped.
void enter_long_mode(const GuestMemory& memory, Vcpu& vcpu, GuestAddress entry);

}  // namespace forkd::vmm
