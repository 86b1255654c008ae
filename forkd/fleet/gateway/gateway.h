#pragma once

#include "forkd/settings.h"

namespace forkd::fleet {

// Serves the socket API from a fleet's nodes until SIGTERM or SIGINT. It stores nothing.
[[noreturn]] void run_gateway(const daemon::Settings& settings);

}  // namespace forkd::fleet
