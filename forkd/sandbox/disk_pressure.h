#pragma once

#include "forkd/sandbox/table.h"

namespace forkd::daemon {

// Holds the disks of the tenants that fill the host's, and releases them once there is room. It goes by the last
// measurements.
void press_on_writers(const Executor& executor, const SandboxTable& table, const pool::Capacity& capacity);

}  // namespace forkd::daemon
