#pragma once

#include "forkd/call.h"
#include "pool/vm.h"

namespace forkd::daemon {

// Runs a command in the guest and carries its streams both ways, until the call ends. Both the client and the guest
// are held to their windows, so neither can make the daemon's memory grow.
Task<> relay_command(CallPtr call, std::shared_ptr<pool::Vm> vm, proto::Command command);

}  // namespace forkd::daemon
