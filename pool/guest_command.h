#pragma once

#include "pool/vm.h"

// Commands that the daemon runs in a guest on a snapshot's behalf, with no client attached.
namespace forkd::pool {

// The snapshot's environment, user and folder, without an argv.
proto::Command default_command(const proto::SnapshotDescription& description);

// Throws unless it ends with status 0 within `limit`. `what` names it in errors, which quote the end of its output.
Task<> run_guest_command(Vm& vm, proto::Command command, std::string what, std::chrono::seconds limit);

// For a clone that has been renewed and thawed.
Task<> run_after_fork(Vm& vm, const proto::SnapshotDescription& description);
// Runs `true`, for the pages that it touches. An image need not have it: this throws only if the guest hangs.
Task<> run_empty_command(Vm& vm, const proto::SnapshotDescription& description);

}  // namespace forkd::pool
