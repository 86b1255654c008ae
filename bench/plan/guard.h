#pragma once

#include <optional>

#include "bench/plan/host_reading.h"
#include "bench/plan/step.h"

// When a step must stop for the host's sake.
namespace forkd::bench::plan {

// What stays available: twice the daemon's default reserve, so that it never has to pause or end a sandbox.
uint64_t memory_floor_bytes(uint64_t host_memory_bytes);

// `start` was read before any load, and `budget_bytes` is how much memory the run may take.
std::optional<Limit> find_danger(const HostReading& start, const HostReading& now,
                                 std::optional<uint64_t> budget_bytes);

struct Ceiling {
  uint32_t sandboxes = 0;
  Limit limit;
};

// How many sandboxes a step may hold at once. `room` is how many more the daemon would run. A daemon of our own has
// no limit but that on its descriptors.
Ceiling find_ceiling(uint32_t room, bool own_daemon, std::optional<uint32_t> asked);

}  // namespace forkd::bench::plan
