#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "base/locked.h"

namespace forkd::vmm {

// Runs `work` at least once after each wake().
class DiskThread {
 public:
  explicit DiskThread(std::function<void()> work)
      : thread_([this, job = std::move(work)] {
          while (wait()) job();
        }) {
    // A thread makes calls while it starts that the jail will not allow.
    auto shared = shared_.lock();
    changed_.wait(shared.native(), [&] { return shared->started; });
  }
  DiskThread(const DiskThread&) = delete;
  DiskThread& operator=(const DiskThread&) = delete;
  ~DiskThread() {
    shared_.lock()->ending = true;
    changed_.notify_all();
    thread_.join();
  }

  void wake() {
    shared_.lock()->woken = true;
    changed_.notify_all();
  }

 private:
  struct Shared {
    bool started = false;
    bool woken = false;
    bool ending = false;
  };

  bool wait() {
    auto shared = shared_.lock();
    if (!std::exchange(shared->started, true)) changed_.notify_all();
    changed_.wait(shared.native(), [&] { return shared->woken || shared->ending; });
    shared->woken = false;
    return !shared->ending;
  }

  Locked<Shared> shared_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace forkd::vmm
