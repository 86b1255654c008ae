#pragma once

#include "base/async/notifier.h"
#include "forkd/sandbox/lifecycle.h"

namespace forkd::daemon {

// Removes or pauses each sandbox when its time is up. A pause that fails is tried again.
class Timeouts {
 public:
  Timeouts(const Executor& executor, SandboxTable& table, Lifecycle& lifecycle);

 private:
  void follow(const SandboxPtr& sandbox, uint64_t not_before_unix_ns = 0);
  Task<> run();
  Task<> expire(SandboxPtr sandbox);

  Lifecycle& lifecycle_;
  std::map<std::pair<uint64_t, std::string>, SandboxPtr> by_time_;
  std::map<std::string, uint64_t> times_;
  Notifier changed_;
};

}  // namespace forkd::daemon
