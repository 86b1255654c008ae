#pragma once

#include "forkd/fleet/gateway/session.h"

// Finds the nodes that have a snapshot or a volume.
namespace forkd::fleet {

// Asks all nodes. The one with the newest snapshot comes first, and a tenant's own name hides the public one.
Task<std::vector<NodePtr>> nodes_with_snapshot(Session& session, std::string name);
struct VolumeSearch {
  NodePtr holder;  // It is null if no node that answered has it.
  std::vector<NodePtr> answered;
};
Task<VolumeSearch> search_volume(Session& session, std::string name);
// Throws if there is no holder.
Task<NodePtr> require_volume(Session& session, std::string name);

// Orders the nodes in a way that depends on the key, is the same on every gateway, and changes little with the fleet.
void order_by_key(std::vector<NodePtr>& nodes, const std::string& key);

// Leaves out the nodes that take no new work. Throws if none is left.
std::vector<NodePtr> taking_work(std::vector<NodePtr> nodes);

}  // namespace forkd::fleet
