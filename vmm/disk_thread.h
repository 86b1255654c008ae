#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <thread>

#include "base/locked.h"

namespace forkd::vmm {

// Runs `work` at least once after each wake(), and again after `retry_interval` for as long as it returns true.
class DiskThread {
 public:
  DiskThread(std::function<bool()> work, std::chrono::milliseconds retry_interval)
      : retry_interval_(retry_interval), thread_([this, job = std::move(work)] {
          for (bool retry = false; wait(retry);) retry = job();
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

  bool wait(bool retry) {
    auto shared = shared_.lock();
    if (!std::exchange(shared->started, true)) changed_.notify_all();
    const auto wanted = [&] { return shared->woken || shared->ending; };
    if (retry) {
      changed_.wait_for(shared.native(), retry_interval_, wanted);
    } else {
      changed_.wait(shared.native(), wanted);
    }
    shared->woken = false;
    return !shared->ending;
  }

  std::chrono::milliseconds retry_interval_;
  Locked<Shared> shared_;
  std::condition_variable changed_;
  std::thread thread_;
};

}  // namespace forkd::vmm
