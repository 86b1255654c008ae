#pragma once

#include "base/async/task.h"

namespace forkd {

// Threads for work that waits for the disk or takes long. Any loop may use them.
class Workers {
 public:
  explicit Workers(size_t threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // With one thread, this is an event loop on which tasks may block.
  Executor executor() const;

  // Rethrows what the job throws. A single thread takes its jobs in order.
  Task<> run(std::function<void()> job);
  // For a job that nobody waits for, and that does not throw.
  void post(std::function<void()> job);
  // Destroys the object on a worker.
  void discard(std::shared_ptr<void> object);

 private:
  struct Threads;
  std::unique_ptr<Threads> threads_;
};

// Runs a short job that may block, such as opening a file or reading /proc, on the helper thread of the caller's loop.
// It never waits behind the long jobs that shared workers get.
Task<> run_blocking(std::function<void()> job);

}  // namespace forkd
