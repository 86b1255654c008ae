#pragma once

#include "forkd/fleet/gateway/session.h"

namespace forkd::fleet {

// Takes a call to the node or nodes that it concerns, and returns its last reply, unless the call has ended.
Task<proto::Reply> route(Session& session, daemon::CallPtr call, proto::Request request);

}  // namespace forkd::fleet
