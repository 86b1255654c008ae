#pragma once

#include <random>

#include "bench/plan/crowd.h"

namespace forkd::bench::plan {

// Finds what a step's sandboxes cost in memory, disk and threads. Make it before the first of them.
class MemoryMeter {
 public:
  explicit MemoryMeter(Site& site);

  // `full` was read while `held` sandboxes lived.
  void note_host(const HostReading& full, uint32_t held, MemoryUse& memory) const;
  // After that, adds the daemon's figures for a sample of each snapshot's sandboxes, of all ages.
  void note_sandboxes(const Crowd& crowd, const Mix& mix, std::mt19937_64& random, MemoryUse& memory) const;

 private:
  Site& site_;
  HostReading empty_;
  uint64_t empty_cache_bytes_;
};

}  // namespace forkd::bench::plan
