#pragma once

#include "pool/vm.h"
#include "proto/api.pb.h"

namespace forkd::pool {

// Adds the steps that the daemon and the VMM took after `request`, in their order. A VMM can lie about its own, but
// only within the time that the daemon waited for it.
Task<> describe_start(std::shared_ptr<Vm> vm, Clock::time_point request, proto::Sandbox& sandbox);

}  // namespace forkd::pool
