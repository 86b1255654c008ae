#pragma once

#include "forkd/lifecycle.h"

namespace forkd::daemon {

// Removes or pauses each sandbox when its time is up.
class Timeouts {
 public:
  Timeouts(const Executor& executor, SandboxTable& table, Lifecycle& lifecycle);

 private:
  void follow(const SandboxPtr& sandbox);
  Task<> run();
  Task<> expire(SandboxPtr sandbox);

  Lifecycle& lifecycle_;
  std::map<std::pair<uint64_t, std::string>, SandboxPtr> by_time_;
  std::map<std::string, uint64_t> times_;
  Notifier changed_;
};

}  // namespace forkd::daemon
