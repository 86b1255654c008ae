#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace forkd::fleet {

// What each node knows of the fleet's unique names, which are those of volumes and idempotency keys: who may have
// each, and which a gateway is giving out now. It is how a gateway learns what a node that is down has.
class Ledger {
 public:
  using Name = uint64_t;  // A digest.
  using Time = std::chrono::steady_clock::time_point;
  // Longer than it takes for a new name to reach a report, and for a report to count as out of date.
  static constexpr std::chrono::seconds report_lag{30};

  // Returns false if it is locked already.
  bool lock(Name name) { return locked_.insert(name).second; }
  void unlock(Name name, Time now) {
    locked_.erase(name);
    for (auto& [node, names] : by_node_) {
      if (const auto found = names.find(name); found != names.end()) found->second = now + report_lag;
    }
  }

  std::vector<std::string> nodes_with(Name name) const {
    std::vector<std::string> nodes;
    for (const auto& [node, names] : by_node_) {
      if (names.contains(name)) nodes.push_back(node);
    }
    return nodes;
  }

  void add(const std::string& node, Name name) { changes_ += by_node_[node].try_emplace(name).second ? 1 : 0; }
  void remove(const std::string& node, Name name) { changes_ += by_node_[node].erase(name); }
  // Names that are locked, or lately were, stay: the report may be older than they are.
  void replace(const std::string& node, const std::set<Name>& reported, Time now) {
    changes_ += std::erase_if(by_node_[node], [&](const auto& entry) {
      return !reported.contains(entry.first) && !locked_.contains(entry.first) && entry.second <= now;
    });
    for (const Name name : reported) add(node, name);
  }

  // Each name with the time until which no report removes it.
  const std::map<std::string, std::map<Name, Time>>& by_node() const { return by_node_; }
  uint64_t changes() const { return changes_; }

 private:
  std::map<std::string, std::map<Name, Time>> by_node_;
  std::set<Name> locked_;
  uint64_t changes_ = 0;
};

}  // namespace forkd::fleet
