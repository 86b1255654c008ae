#pragma once

#include <cstdint>

#include "pool/cgroups.h"

namespace forkd::pool {

// The memory that the VMs can draw on: the host's, or less under a cgroup's limit.
struct HostMemory {
  uint64_t total_bytes = 0;
  uint64_t available_bytes = 0;
  double pressure_percent = 0;  // The share of time in which some task waited for memory.
};

HostMemory read_host_memory(const Cgroups& cgroups);

}  // namespace forkd::pool
