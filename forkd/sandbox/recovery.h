#pragma once

#include "forkd/sandbox/lifecycle.h"

namespace forkd::daemon {

// Fills the table with what the last daemon left: paused sandboxes from their pins, and running ones from its
// journal. A VM that cannot be adopted is killed, and its sandbox is shown as ended.
void recover_sandboxes(Host& host, SandboxTable& table, Lifecycle& lifecycle);

}  // namespace forkd::daemon
