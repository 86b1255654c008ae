#pragma once

#include <memory>
#include <string>

#include "base/locked.h"
#include "forkd/fleet/ledger.h"
#include "forkd/fleet/settings.h"

namespace forkd::fleet {

// What the daemon's thread shares with the port's.
struct NodeState {
  uint64_t number = 0;
  std::string report;  // The latest NodeReport, which the first writes and the second sends.
  Ledger ledger;       // The second changes it, and the first stores it.
};
using SharedNodeState = std::shared_ptr<Locked<NodeState>>;

// Where gateways reach a node. It passes their calls to the daemon's socket, and keeps TLS off the daemon's thread.
// Throws if it cannot listen, and then serves until the process ends.
void start_node_port(const Settings& settings, const std::string& socket_path, SharedNodeState node_state);

}  // namespace forkd::fleet
