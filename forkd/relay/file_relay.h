#pragma once

#include "forkd/rpc/call.h"
#include "pool/vm.h"

namespace forkd::daemon {

// Has the guest carry out a file request, and carries its items both ways until the call ends.
Task<> relay_files(CallPtr call, std::shared_ptr<pool::Vm> vm, proto::FileRequest request, std::string default_user);

}  // namespace forkd::daemon
