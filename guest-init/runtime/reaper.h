#pragma once

#include <sys/types.h>

#include <functional>
#include <map>

#include "base/fd.h"
#include "guest-init/runtime/event_loop.h"

namespace forkd::guest {

// Reaps every child of this process, orphans included. It blocks SIGCHLD.
class Reaper {
 public:
  explicit Reaper(EventLoop& loop);

  // Calls back once, with the status as waitpid gives it.
  void expect(pid_t pid, std::function<void(int)> on_exit) { expected_[pid] = std::move(on_exit); }
  void forget(pid_t pid) { expected_.erase(pid); }

 private:
  void reap();

  Fd signals_;
  Watch watch_;
  Timer next_turn_;
  std::map<pid_t, std::function<void(int)>> expected_;
};

}  // namespace forkd::guest
