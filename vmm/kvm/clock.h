#pragma once

#include <span>

#include "vmm/kvm/vcpu.h"

// The guest's monotonic time. It stands still in a snapshot and in a pause, so the guest sees no lockup and no
// burst of timers afterwards. The agent sets the wall clock.
namespace forkd::vmm {

// Call before the LAPICs are saved: a timer that fires in between is then delivered twice rather than never.
proto::ClockState save_clock(const Vm& vm, std::span<const Vcpu> vcpus);

// Call after the LAPICs are restored: KVM drops a TSC deadline unless the timer is already in deadline mode.
void restore_clock(const Vm& vm, std::span<Vcpu> vcpus, const proto::ClockState& state, uint32_t tsc_khz);

}  // namespace forkd::vmm
