#pragma once

#include "forkd/sandbox/lifecycle.h"

// What becomes of the running sandboxes when the daemon stops.
namespace forkd::daemon {

// The most disk that a stop could take, by the last measurements.
uint64_t bytes_to_pause_all(const SandboxTable& table);

// Does with each what `on_stop` says. Returns how many could not be paused, and so run on for the next daemon.
Task<size_t> put_sandboxes_away(SandboxTable& table, Lifecycle& lifecycle, OnStop on_stop);

}  // namespace forkd::daemon
