#pragma once

#include "forkd/sandbox/lifecycle.h"
#include "forkd/sandbox/on_stop.h"

namespace forkd::daemon {

// Does with each running sandbox what `on_stop` says, when the daemon stops. Returns how many could not be paused, and
// so run on for the next daemon.
Task<size_t> put_sandboxes_away(const Loops& loops, const Directory& directory, Lifecycle& lifecycle, OnStop on_stop);

}  // namespace forkd::daemon
