#pragma once

#include <map>

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "forkd/snapshots/service.h"

namespace forkd::fleet {

// Keeps a node's public snapshots in step with the registries that the operator lists. forkctl does each pull, as a
// child process and a client like any other, so the daemon itself speaks to no registry.
class Puller {
 public:
  Puller(daemon::Host& host, daemon::SnapshotService& snapshots);

  bool has_registries() const { return !settings_.registries.empty(); }
  // Pulls the snapshot if the caller would not find it otherwise. Requests for the same name share one pull.
  Task<> ensure(const daemon::Tenant& caller, std::string name);

 private:
  struct Attempt {
    std::optional<Clock::time_point> ended;
    std::string failure;
    Notifier changed;
  };

  Task<> pull_missing(std::string name, std::shared_ptr<Attempt> attempt);
  // Returns why it failed, or nothing.
  Task<std::string> pull(std::string reference, std::string name);
  Task<> follow_tags();
  Task<> keep_pool(std::string name, PoolSize size);

  daemon::Host& host_;
  daemon::SnapshotService& snapshots_;
  const Settings& settings_;
  const daemon::Tenant& admin_;
  std::map<std::string, std::shared_ptr<Attempt>> attempts_;  // Under way, or failed a moment ago.
  Semaphore children_{4};
};

}  // namespace forkd::fleet
