#pragma once

#include <string>
#include <vector>

#include "client/connection.h"

// What builds leave behind: the earlier snapshots of a name, and cached steps.
namespace forkd::client {

// Points the name at its previous snapshot, which it returns, and forgets the current one.
proto::Snapshot rollback_snapshot(Connection& connection, const std::string& name);

// With the cached steps, which Client::list_snapshots() leaves out.
std::vector<proto::Snapshot> list_all_snapshots(Connection& connection);

}  // namespace forkd::client
