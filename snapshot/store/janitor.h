#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "base/locked.h"

namespace forkd::snapshot {

// A thread for slow clean-up: removing a large file, or freeing a large cache, takes up to a second.
class Janitor {
 public:
  Janitor();
  Janitor(const Janitor&) = delete;
  Janitor& operator=(const Janitor&) = delete;
  // Finishes what was posted.
  ~Janitor();

  // Chores run in order, and do not throw.
  void post(std::function<void()> chore);
  // Waits for all that was posted before.
  void wait();

 private:
  struct Queue {
    std::deque<std::function<void()>> chores;
    bool stopping = false;
  };

  void run();

  Locked<Queue> queue_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace forkd::snapshot
