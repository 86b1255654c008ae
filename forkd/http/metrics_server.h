#pragma once

#include <string>

namespace forkd::daemon {

// Serves GET /metrics at [HOST:]PORT for the rest of the process's life, on a thread that takes no signals. It asks
// the daemon at `socket_path` like any client, and so works from outside the emulated host too.
void start_metrics_server(const std::string& address, const std::string& socket_path);
// Likewise serves GET /health, which tells only whether the daemon answers.
void start_health_server(const std::string& address, const std::string& socket_path);

}  // namespace forkd::daemon
