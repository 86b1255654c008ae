#pragma once

#include <list>

#include "base/async/task.h"

namespace forkd {

// Wakes tasks that wait for something to change. They then look again at what they wait for. It belongs to one loop.
class Notifier {
 public:
  Notifier() = default;
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;

  // Returns false if the deadline came first. The notifier must outlive the wait.
  Task<bool> wait(Clock::time_point deadline = Clock::time_point::max());
  void notify_all();

 private:
  struct Waiter;
  std::list<Waiter*> waiters_;
};

// A notifier whose waiters are on one loop, and which any thread can notify. Copies share one state.
//
// A task that looks at shared state and then waits misses nothing, since its loop delivers the news only afterwards.
class Wakeup {
 public:
  explicit Wakeup(Executor waiters_loop) : loop_(std::move(waiters_loop)) {}

  Task<bool> wait(Clock::time_point deadline = Clock::time_point::max()) const { return notifier_->wait(deadline); }
  void notify_all() const {
    dispatch_to(loop_, [notifier = notifier_] { notifier->notify_all(); });
  }

 private:
  Executor loop_;
  std::shared_ptr<Notifier> notifier_ = std::make_shared<Notifier>();
};

}  // namespace forkd
