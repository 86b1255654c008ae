#pragma once

#include <future>
#include <thread>

#include "base/async/loops.h"

namespace forkd::test {

// Runs loops in the background for as long as it lives.
class RunningLoops {
 public:
  explicit RunningLoops(Loops& loops) : loops_(loops), thread_([&loops] { loops.run(); }) {}
  RunningLoops(const RunningLoops&) = delete;
  RunningLoops& operator=(const RunningLoops&) = delete;
  ~RunningLoops() { loops_.stop(); }

 private:
  Loops& loops_;
  std::jthread thread_;
};

template <typename T>
Task<> fulfil(Task<T> task, std::promise<T> promise) {
  try {
    if constexpr (std::is_void_v<T>) {
      co_await std::move(task);
      promise.set_value();
    } else {
      T value = co_await std::move(task);
      promise.set_value(std::move(value));
    }
  } catch (...) {
    promise.set_exception(std::current_exception());
  }
}

// Tasks that are started on one loop begin in the same order.
template <typename T>
std::future<T> start_on(const Executor& loop, Task<T> task) {
  std::promise<T> promise;
  std::future<T> outcome = promise.get_future();
  spawn(loop, fulfil(std::move(task), std::move(promise)));
  return outcome;
}

// For looking at what belongs to a loop.
template <typename Function>
auto ask_on(const Executor& loop, Function function) {
  const auto task = std::make_shared<std::packaged_task<decltype(function())()>>(std::move(function));
  auto outcome = task->get_future();
  post_to(loop, [task] { (*task)(); });
  return outcome.get();
}

}  // namespace forkd::test
