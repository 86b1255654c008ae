#pragma once

#include <deque>
#include <map>

#include "pool/launcher.h"

namespace forkd::daemon {

// Snapshots that have no name yet, each kept for the connection that made it, so that a builder can try it out first.
class Drafts {
 public:
  static constexpr size_t max_per_connection = 4;

  // The connection's oldest makes way if it has too many.
  void keep(uint64_t connection_number, std::string tenant, pool::SnapshotPtr snapshot) {
    std::deque<Draft>& kept = by_connection_[connection_number];
    kept.push_back({std::move(tenant), std::move(snapshot)});
    if (kept.size() > max_per_connection) kept.pop_front();
  }
  void release(uint64_t connection_number) { by_connection_.erase(connection_number); }

  std::vector<std::string> ids_of(std::string_view tenant) const {
    std::vector<std::string> ids;
    for (const auto& [connection, kept] : by_connection_) {
      for (const Draft& draft : kept) {
        if (draft.tenant == tenant) ids.push_back(draft.snapshot->id());
      }
    }
    return ids;
  }

 private:
  struct Draft {
    std::string tenant;
    pool::SnapshotPtr snapshot;
  };
  std::map<uint64_t, std::deque<Draft>> by_connection_;
};

}  // namespace forkd::daemon
