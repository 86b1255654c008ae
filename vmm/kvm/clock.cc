#include "vmm/kvm/clock.h"

#include <sys/ioctl.h>

#include <utility>

#include "vmm/kvm/msr.h"

namespace forkd::vmm {
namespace {

struct Instant {
  uint64_t tsc = 0;
  uint64_t kvmclock_ns = 0;
};

// Linux declares the TSC unstable if it parts from kvm-clock by some hundred microseconds, and this thread can be
// preempted or throttled for far longer between two ioctls.
Instant read_both_clocks(const Vm& vm, const Vcpu& vcpu) {
  constexpr int most_attempts = 4;
  constexpr uint64_t close_enough_ticks = 100'000;
  Instant best;
  uint64_t narrowest = UINT64_MAX;
  for (int attempt = 0; attempt < most_attempts && narrowest > close_enough_ticks; ++attempt) {
    const uint64_t before = vcpu.read_msr(msr::tsc);
    kvm_clock_data clock{};
    check(::ioctl(vm.fd(), KVM_GET_CLOCK, &clock), "read kvm-clock");
    const uint64_t width = vcpu.read_msr(msr::tsc) - before;
    if (width >= narrowest) continue;
    narrowest = width;
    best = {.tsc = before + width / 2, .kvmclock_ns = clock.clock};
  }
  return best;
}

}  // namespace

proto::ClockState save_clock(const Vm& vm, std::span<const Vcpu> vcpus) {
  proto::ClockState state;
  const uint64_t first_offset = vcpus.front().tsc_offset();
  for (const Vcpu& vcpu : vcpus) {
    state.add_tsc_skews(static_cast<int64_t>(vcpu.tsc_offset() - first_offset));
    state.add_tsc_deadlines(vcpu.read_msr(msr::tsc_deadline));
  }
  const Instant now = read_both_clocks(vm, vcpus.front());
  state.set_tsc(now.tsc);
  state.set_kvmclock_ns(now.kvmclock_ns);
  return state;
}

void restore_clock(const Vm& vm, std::span<Vcpu> vcpus, const proto::ClockState& state, uint32_t tsc_khz) {
  if (std::cmp_not_equal(state.tsc_skews_size(), vcpus.size()) ||
      std::cmp_not_equal(state.tsc_deadlines_size(), vcpus.size())) {
    fail(ErrorCode::damaged, "the saved clock is for another number of vCPUs");
  }
  const kvm_clock_data clock{.clock = state.kvmclock_ns()};
  check(::ioctl(vm.fd(), KVM_SET_CLOCK, &clock), "restore kvm-clock");

  // kvm-clock runs from here on, so the TSC is set to have run for as long.
  constexpr int64_t ns_per_ms = 1'000'000;
  const Instant now = read_both_clocks(vm, vcpus.front());
  const int64_t ticks = static_cast<int64_t>(now.kvmclock_ns - state.kvmclock_ns()) * tsc_khz / ns_per_ms;
  // Offsets keep the vCPUs exactly in step. A write to the TSC itself goes through KVM's guesses at what is meant.
  const uint64_t offset = vcpus.front().tsc_offset() + state.tsc() + static_cast<uint64_t>(ticks) - now.tsc;
  int index = 0;
  for (Vcpu& vcpu : vcpus) vcpu.set_tsc_offset(offset + static_cast<uint64_t>(state.tsc_skews(index++)));

  // After the TSC, against which KVM turns a deadline into a delay.
  index = 0;
  for (Vcpu& vcpu : vcpus) {
    if (const uint64_t deadline = state.tsc_deadlines(index++); deadline != 0) {
      vcpu.write_msr(msr::tsc_deadline, deadline);
    }
  }
}

}  // namespace forkd::vmm
