#pragma once

#include "forkd/sandbox/directory.h"

namespace forkd::daemon {

// A sandbox that had a VM when the census was taken.
struct Running {
  SandboxPtr sandbox;
  pool::VmGauge vm;
  pool::Usage usage;
  uint64_t pause_bytes = 0;
  Clock::time_point last_active;
  bool tied_to_connection = false;
  bool disk_held = false;
};

// One walk over all sandboxes, for everything that the monitor decides. It belongs on no event loop.
using Census = std::vector<Running>;
Census take_census(const Directory& directory);

// The most disk that a stop could take, by the last measurements.
uint64_t bytes_to_pause_all(const Census& census);

}  // namespace forkd::daemon
