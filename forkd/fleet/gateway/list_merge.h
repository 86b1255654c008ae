#pragma once

#include "forkd/fleet/gateway/session.h"

namespace forkd::fleet {

// Serves `list_sandboxes` or `list_snapshots`. It merges the nodes' lists, which come sorted, and sends the result in
// parts as fast as the client reads them. It finishes the call. The items of a node that is lost are left out.
Task<> merge_lists(Session& session, daemon::CallPtr call, proto::Request request);

}  // namespace forkd::fleet
