#pragma once

#include "forkd/sandbox/census.h"

namespace forkd::daemon {

// Holds the disks of the tenants that fill the host's, and releases them once there is room. It goes by the last
// measurements, and looks at files.
void press_on_writers(const Loops& loops, const Census& census, const pool::Capacity& capacity);

}  // namespace forkd::daemon
