#pragma once

#include "forkd/fleet/settings.h"

namespace forkd::fleet {

// Serves the socket API from a fleet's nodes until SIGTERM or SIGINT. It stores nothing.
[[noreturn]] void run_gateway(const Settings& settings, const std::string& socket_path);

}  // namespace forkd::fleet
