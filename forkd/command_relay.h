#pragma once

#include "forkd/call.h"
#include "pool/vm.h"

namespace forkd::daemon {

void check_environment(const google::protobuf::RepeatedPtrField<std::string>& variables);

// Runs a command in the guest and carries its streams both ways, until the call ends. Both the client and the guest
// are held to their windows, so neither can make the daemon's memory grow.
Task<> relay_command(CallPtr call, std::shared_ptr<pool::Vm> vm, proto::Command command);

// The sandbox that a `list_commands`, `attach`, `steer` or `kill` names. Null for any other request.
const std::string* sandbox_of_detached_call(const proto::Request& request);
Task<> relay_detached_call(CallPtr call, std::shared_ptr<pool::Vm> vm, const proto::Request& request);

}  // namespace forkd::daemon
