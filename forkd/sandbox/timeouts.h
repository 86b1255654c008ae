#pragma once

#include "forkd/sandbox/lifecycle.h"

namespace forkd::daemon {

// Removes or pauses each sandbox when its time is up. A pause that fails is tried again.
class Timeouts {
 public:
  Timeouts(const Loops& loops, SandboxTable& table, Lifecycle& lifecycle, Editor& editor);

 private:
  // Of one loop's sandboxes.
  struct Schedule {
    std::map<std::pair<uint64_t, std::string>, SandboxPtr> by_time;
    std::map<std::string, uint64_t> times;
    Notifier changed;
  };

  void follow(const SandboxPtr& sandbox, uint64_t not_before_unix_ns = 0);
  Task<> run(Schedule& schedule);
  Task<> expire(SandboxPtr sandbox);

  Lifecycle& lifecycle_;
  Editor& editor_;
  std::vector<Schedule> schedules_;
};

}  // namespace forkd::daemon
