#pragma once

#include <atomic>
#include <vector>

#include "base/async/task.h"

namespace forkd {

// Event loops, each with a thread. The first is the home loop, which gets the work that concerns the whole process.
class Loops {
 public:
  explicit Loops(size_t count);
  Loops(const Loops&) = delete;
  Loops& operator=(const Loops&) = delete;
  ~Loops();

  size_t size() const { return executors_.size(); }
  const Executor& operator[](size_t index) const { return executors_[index]; }
  const std::vector<Executor>& all() const { return executors_; }
  const Executor& home() const { return executors_.front(); }
  // The index of the caller's loop. It is that of the home loop on any other thread.
  static size_t current();
  const Executor& here() const { return executors_[current()]; }
  // Each loop in turn, to spread work that belongs to none.
  const Executor& next() const { return executors_[turns_++ % size()]; }

  // Runs the home loop on this thread, and each other on a new one. Returns once stop() has ended them all. An
  // exception that leaves a loop is logged, and stops them too.
  void run();
  void stop();

  // Runs the function on each loop in turn.
  Task<> call_on_each(std::function<void()> job) const;

 private:
  struct Context;
  void run_one(size_t index);

  std::vector<std::unique_ptr<Context>> contexts_;
  std::vector<Executor> executors_;
  mutable std::atomic<size_t> turns_ = 0;
};

}  // namespace forkd
