#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <utility>  // Boost 1.81's awaitable.hpp needs this first.

// clang-format off
#include <boost/asio/awaitable.hpp>
// clang-format on

// Coroutines. Each runs on one event loop, which has one thread, so the tasks of a loop share state without locks.
//
// GCC 12 destroys some temporaries of a co_await expression twice: aggregates in braces, and lambdas that capture
// objects by value. Give those a name first.
namespace forkd {

namespace asio = boost::asio;
using Executor = asio::any_io_executor;
using Clock = std::chrono::steady_clock;

template <typename T = void>
using Task = asio::awaitable<T>;

// Both start a task that nobody waits for. An exception that leaves it is a bug, and is logged. Any thread may call
// them. On the caller's own loop, the first runs the task until it waits. The second never does, so its caller may hold
// a lock.
void spawn(const Executor& executor, Task<> task);
void spawn_later(const Executor& executor, Task<> task);

// Whether the calling thread runs the executor's loop.
bool is_current(const Executor& executor);
// Both run `job` on the executor's loop, and any thread may call them. The second runs it at once if that is the
// caller's own loop.
void post_to(const Executor& executor, std::function<void()> job);
template <typename Job>
void dispatch_to(const Executor& executor, Job&& job) {
  if (is_current(executor)) {
    job();
  } else {
    post_to(executor, std::forward<Job>(job));
  }
}

// Runs the task on the executor's loop, and brings its result or its exception back to the caller's.
Task<> run_on(Executor executor, Task<> task);
template <typename T>
Task<T> run_on(Executor executor, Task<T> task) {
  std::optional<T> result;
  const auto store = [](Task<T> inner, std::optional<T>& place) -> Task<> {
    T value = co_await std::move(inner);
    place.emplace(std::move(value));
  };
  Task<> storing = store(std::move(task), result);
  co_await run_on(std::move(executor), std::move(storing));
  co_return std::move(*result);
}
// The same for a plain function.
Task<> call_on(Executor executor, std::function<void()> job);

Task<> sleep_for(Clock::duration duration);
// Lets the loop's other work go first.
Task<> yield_to_others();

// Runs step(0) to step(count - 1), at most `width` at a time. After a failure no more begin, and the first failure is
// thrown once those that had begun have ended.
Task<> run_at_once(size_t count, size_t width, const std::function<Task<>(size_t)>& step);

// Calls the function at the end of its scope.
class OnExit {
 public:
  explicit OnExit(std::function<void()> action) : action_(std::move(action)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { action_(); }

 private:
  std::function<void()> action_;
};

}  // namespace forkd
