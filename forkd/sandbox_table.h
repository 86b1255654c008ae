#pragma once

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "forkd/sandbox.h"

namespace forkd::daemon {

// The sandboxes that clients can name: running ones, paused ones, and the latest that ended by themselves.
class SandboxTable {
 public:
  static constexpr size_t max_ended = 256;

  // Takes an ID, or a prefix that only one has.
  SandboxPtr find(const std::string& id) const;
  // Those that have not ended and have all of the labels, oldest first.
  std::vector<SandboxPtr> matching(const google::protobuf::Map<std::string, std::string>& labels) const;
  std::vector<SandboxPtr> owned_by(uint64_t connection_number) const;
  size_t living_count() const { return sandboxes_.size() - ended_.size(); }

  void add(const SandboxPtr& sandbox);
  void erase(const Sandbox& sandbox);

  // The sandbox runs on this VM from now on, and ends if the VM does.
  void attach(const SandboxPtr& sandbox, std::shared_ptr<pool::Vm> vm, pool::SnapshotPtr base);
  // Kills the sandbox's VM, if it has one, and ends its open calls with `reason`.
  static void detach(Sandbox& sandbox, const Error& reason);

 private:
  void record_end(const SandboxPtr& sandbox);

  std::map<std::string, SandboxPtr> sandboxes_;
  std::set<std::pair<uint64_t, std::string>> ids_by_owner_;
  std::deque<std::string> ended_;
};

}  // namespace forkd::daemon
