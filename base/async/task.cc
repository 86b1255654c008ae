#include "base/async/task.h"

#include <spdlog/spdlog.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/use_awaitable.hpp>

#include "base/async/notifier.h"

namespace forkd {
namespace {

Task<> call_job(const std::function<void()>& job) {
  job();
  co_return;
}

struct Batch {
  const std::function<Task<>(size_t)>& step;
  size_t count;
  size_t next = 0;
  size_t lanes = 0;
  std::exception_ptr failure;
  Notifier lane_ended;
};

Task<> run_lane(Batch& batch) {
  try {
    while (batch.next < batch.count && !batch.failure) co_await batch.step(batch.next++);
  } catch (...) {
    if (!batch.failure) batch.failure = std::current_exception();
  }
  --batch.lanes;
  batch.lane_ended.notify_all();
}

}  // namespace

Task<> run_at_once(size_t count, size_t width, const std::function<Task<>(size_t)>& step) {
  const Executor executor = co_await asio::this_coro::executor;
  const size_t lanes = std::clamp<size_t>(count, 1, width);
  Batch batch{.step = step, .count = count, .lanes = lanes};
  for (size_t lane = 1; lane < lanes; ++lane) spawn(executor, run_lane(batch));
  co_await run_lane(batch);
  while (batch.lanes > 0) co_await batch.lane_ended.wait();
  if (batch.failure) std::rethrow_exception(batch.failure);
}

void spawn(const Executor& executor, Task<> task) {
  asio::co_spawn(executor, std::move(task), [](const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const std::exception& error) {
      spdlog::error("a background task failed: {}", error.what());
    }
  });
}

void spawn_later(const Executor& executor, Task<> task) {
  asio::post(executor, [executor, queued = std::move(task)]() mutable { spawn(executor, std::move(queued)); });
}

void post_to(const Executor& executor, std::function<void()> job) {
  asio::post(executor, std::move(job));
}

Task<> sleep_for(Clock::duration duration) {
  Notifier never;
  co_await never.wait(Clock::now() + duration);
}

Task<> yield_to_others() {
  const Executor executor = co_await asio::this_coro::executor;
  co_await asio::post(executor, asio::use_awaitable);
}

bool is_current(const Executor& executor) {
  // Boost 1.81's target() does not check the type.
  using OfLoop = asio::io_context::executor_type;
  return executor.target_type() == typeid(OfLoop) && executor.target<OfLoop>()->running_in_this_thread();
}

Task<> run_on(Executor executor, Task<> task) {
  if (is_current(executor)) return task;
  return asio::co_spawn(executor, std::move(task), asio::use_awaitable);
}

Task<> call_on(Executor executor, std::function<void()> job) {
  co_await run_on(std::move(executor), call_job(job));
}

}  // namespace forkd
