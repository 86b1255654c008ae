#pragma once

#include "forkd/rpc/call.h"

namespace forkd::daemon {

// Finishes the call with any reply. A list of sandboxes, snapshots or volumes that does not fit in a frame goes in
// parts, which the client joins.
void finish_in_parts(Call& call, proto::Reply reply);

}  // namespace forkd::daemon
