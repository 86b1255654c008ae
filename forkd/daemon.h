#pragma once

#include "forkd/settings.h"

namespace forkd::daemon {

// Serves until SIGTERM, SIGINT or SIGUSR2, and then ends the process. Throws if it cannot start.
[[noreturn]] void serve_until_stopped(const Settings& settings);

}  // namespace forkd::daemon
