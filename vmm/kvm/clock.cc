#include "vmm/kvm/clock.h"

#include <sys/ioctl.h>

#include <utility>

#include "vmm/kvm/msr.h"

namespace forkd::vmm {

proto::ClockState save_clock(const Vm& vm, std::span<const Vcpu> vcpus) {
  proto::ClockState state;
  const uint64_t first_offset = vcpus.front().tsc_offset();
  for (const Vcpu& vcpu : vcpus) {
    state.add_tsc_skews(static_cast<int64_t>(vcpu.tsc_offset() - first_offset));
    state.add_tsc_deadlines(vcpu.read_msr(msr::tsc_deadline));
  }
  state.set_tsc(vcpus.front().read_msr(msr::tsc));
  kvm_clock_data clock{};
  check(::ioctl(vm.fd(), KVM_GET_CLOCK, &clock), "save kvm-clock");
  state.set_kvmclock_ns(clock.clock);
  return state;
}

void restore_clock(const Vm& vm, std::span<Vcpu> vcpus, const proto::ClockState& state) {
  if (std::cmp_not_equal(state.tsc_skews_size(), vcpus.size()) ||
      std::cmp_not_equal(state.tsc_deadlines_size(), vcpus.size())) {
    fail(ErrorCode::damaged, "the saved clock is for another number of vCPUs");
  }
  // Offsets keep the vCPUs exactly in step. A write to the TSC itself goes through KVM's guesses at what is meant.
  const uint64_t offset = vcpus.front().tsc_offset() + state.tsc() - vcpus.front().read_msr(msr::tsc);
  int index = 0;
  for (Vcpu& vcpu : vcpus) vcpu.set_tsc_offset(offset + static_cast<uint64_t>(state.tsc_skews(index++)));

  const kvm_clock_data clock{.clock = state.kvmclock_ns()};
  check(::ioctl(vm.fd(), KVM_SET_CLOCK, &clock), "restore kvm-clock");

  // After the TSC, against which KVM turns a deadline into a delay.
  index = 0;
  for (Vcpu& vcpu : vcpus) {
    if (const uint64_t deadline = state.tsc_deadlines(index++); deadline != 0) {
      vcpu.write_msr(msr::tsc_deadline, deadline);
    }
  }
}

}  // namespace forkd::vmm
