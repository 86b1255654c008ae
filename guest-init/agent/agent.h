#pragma once

#include <chrono>

#include "base/fd.h"
#include "guest-init/net/egress.h"
#include "guest-init/runtime/machine.h"

namespace forkd::guest {

// Says Hello on a SOCK_SEQPACKET socket, and serves proto/agent.proto until the host closes it. Takes over the
// process: it reaps all children, blocks SIGCHLD and ignores SIGPIPE. Descriptors 0 to 2 must be open.
void serve_host(Fd socket, Workload& workload, ClonedState& cloned_state, Leftovers& leftovers,
                std::chrono::milliseconds freeze_limit, EgressSockets egress = {});

}  // namespace forkd::guest
