#pragma once

#include "forkd/fleet/node/port.h"
#include "forkd/host/host.h"
#include "forkd/sandbox/table.h"

namespace forkd::fleet {

// Writes what gateways need to place requests into the node_state, each second and for ever.
Task<> write_reports(daemon::Host& host, const daemon::SandboxTable& table, SharedNodeState node_state);

}  // namespace forkd::fleet
