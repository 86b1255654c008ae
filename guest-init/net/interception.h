#pragma once

#include "guest-init/net/egress.h"

namespace forkd::guest {

// Has the kernel hand the agent each DNS query, and each TCP connection to an address that is not the guest's own.
// Loopback must be up. If the kernel cannot do it, this says so on the console and returns no sockets.
EgressSockets intercept_egress();

}  // namespace forkd::guest
