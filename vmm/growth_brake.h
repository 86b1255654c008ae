#pragma once

#include <cstdint>

#include "base/memory_gauge.h"

namespace forkd::vmm {

// Holds a growing guest still while the host or a cgroup is out of memory, until the daemon has made room.
//
// Each VMM looks for itself, as it uses CPU time. So however late the daemon is, and also if there is none, a guest
// takes no more past the floor than it can write between two looks.
class GrowthBrake {
 public:
  // From now on the calling thread gets a Kick::cpu_tick for each few milliseconds that the process runs.
  GrowthBrake(const MemoryGauge& memory, uint64_t floor_bytes);

  void set_floor(uint64_t floor_bytes);
  // Call it at each tick, and now and then while it is engaged.
  void look();
  bool engaged() const { return engaged_; }

 private:
  const MemoryGauge& memory_;
  uint64_t floor_bytes_ = 0;
  uint64_t first_total_bytes_ = 0;  // When the floor was set.
  uint64_t faults_at_last_room_ = 0;
  bool engaged_ = false;
};

}  // namespace forkd::vmm
