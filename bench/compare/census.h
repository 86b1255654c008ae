#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>

namespace forkd::bench {

// What a VMM and its guest have done so far. Faults and bytes do not depend on the speed of the
// hardware, while exits and wake-ups include the guest's timer ticks.
struct Counts {
  uint64_t host_faults = 0;    // Of the VMM's process, those that KVM causes included.
  uint64_t nested_faults = 0;  // Exits for a page that KVM had not mapped, or not for writing.
  uint64_t exits = 0;
  uint64_t wake_ups = 0;  // Of the VMM's threads.
  uint64_t private_bytes = 0;
};

// KVM's counts are in debugfs, which root mounts for this process alone if need be.
class Census {
 public:
  // Call it before any thread or child starts.
  Census();

  bool sees_kvm() const { return sees_kvm_; }
  Counts of(pid_t pid) const;
  // For when the VMM that will serve is not known yet.
  std::map<pid_t, Counts> of_descendants() const;

 private:
  bool sees_kvm_ = false;
};

}  // namespace forkd::bench
