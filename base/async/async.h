#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <utility>  // Boost 1.81's awaitable.hpp needs this first.

// clang-format off
#include <boost/asio/awaitable.hpp>
// clang-format on

// The daemon's coroutines all run on one thread, which owns their state. Only Workers::run() leaves it.
//
// GCC 12 destroys some temporaries of a co_await expression twice: aggregates in braces, and lambdas that capture
// objects by value. Give those a name first.
namespace forkd {

namespace asio = boost::asio;
using Executor = asio::any_io_executor;
using Clock = std::chrono::steady_clock;

template <typename T = void>
using Task = asio::awaitable<T>;

// Starts a task that nobody waits for. An exception that leaves it is a bug, and is logged.
void spawn(const Executor& executor, Task<> task);

Task<> sleep_for(Clock::duration duration);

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

// Wakes tasks that wait for something to change. They then look again at what they wait for.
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

// Lets a limited number of tasks in at once, in the order of their arrival.
class Turnstile {
 public:
  class Pass {
   public:
    Pass() = default;
    explicit Pass(Turnstile& turnstile) : turnstile_(&turnstile, [](Turnstile* held) { held->leave(); }) {}

   private:
    std::unique_ptr<Turnstile, void (*)(Turnstile*)> turnstile_{nullptr, nullptr};
  };

  explicit Turnstile(size_t capacity) : free_(capacity) {}
  Task<Pass> enter();

 private:
  void leave();

  size_t free_;
  std::list<Notifier*> queue_;
};

// Threads for work that waits for the disk or takes long.
class Workers {
 public:
  explicit Workers(size_t threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // Rethrows what the job throws.
  Task<> run(std::function<void()> job);
  // Destroys the object on a worker.
  void discard(std::shared_ptr<void> object);

 private:
  struct Threads;
  std::unique_ptr<Threads> threads_;
};

// Runs `job` on the executor's thread. Any thread may call.
void post_to(const Executor& executor, std::function<void()> job);

// Pauses that double after each failure in a row.
class Backoff {
 public:
  Clock::duration next() { return std::exchange(pause_, std::min(pause_ * 2, longest)); }
  void reset() { pause_ = shortest; }

 private:
  static constexpr Clock::duration shortest = std::chrono::milliseconds(50);
  static constexpr Clock::duration longest = std::chrono::seconds(30);
  Clock::duration pause_ = shortest;
};

}  // namespace forkd
