#pragma once

#include "forkd/relay/guest_relay.h"

namespace forkd::daemon {

void check_environment(const google::protobuf::RepeatedPtrField<std::string>& variables);

// Throws if the request's command could not run in any sandbox, or cannot go with the rest of the request.
void check_job(const proto::CreateRequest& request);

// Sends a command to the guest before it returns. The caller then awaits the relay's pass_input().
std::shared_ptr<GuestRelay> start_command(const CallPtr& call, const std::shared_ptr<pool::Vm>& vm,
                                          proto::Command command);

// Serves `list_commands`, `attach`, `steer` and `kill`.
Task<> relay_detached_call(CallPtr call, std::shared_ptr<pool::Vm> vm, const proto::Request& request);

}  // namespace forkd::daemon
