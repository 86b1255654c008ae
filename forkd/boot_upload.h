#pragma once

#include "forkd/call.h"
#include "forkd/host.h"

namespace forkd::daemon {

// Checks the request, and stores the BootParts that follow it.
Task<pool::BootFiles> receive_boot_files(Call& call, const proto::BootRequest& request, Host& host);

}  // namespace forkd::daemon
