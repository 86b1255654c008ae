#pragma once

#include "forkd/fleet/gateway/session.h"

namespace forkd::fleet {

// Chooses a node for a `create`, and tries others until one makes the sandboxes. Returns the whole reply.
//
// A node whose connection breaks may have made them. So they start out tied to that connection, and are freed from it
// only once the gateway knows their IDs, after which it tries no other node.
Task<proto::Reply> place(Session& session, daemon::Call& call, proto::CreateRequest request);

// Chooses a node for work that needs no snapshot.
NodePtr least_busy(std::vector<NodePtr> nodes);

}  // namespace forkd::fleet
