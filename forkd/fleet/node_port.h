#pragma once

#include <memory>
#include <string>

#include "base/locked.h"
#include "forkd/fleet/settings.h"

namespace forkd::fleet {

// The latest NodeReport, which the daemon's thread writes and the port's thread sends.
struct Bulletin {
  uint64_t number = 0;
  std::string report;
};
using SharedBulletin = std::shared_ptr<Locked<Bulletin>>;

// Where gateways reach a node. It passes their calls to the daemon's socket, and keeps TLS off the daemon's thread.
// Throws if it cannot listen, and then serves until the process ends.
void start_node_port(const Settings& settings, const std::string& socket_path, SharedBulletin bulletin);

}  // namespace forkd::fleet
