#include "base/async/async.h"

#include <spdlog/spdlog.h>

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/impl/src.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/use_awaitable.hpp>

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

void post_to(const Executor& executor, std::function<void()> job) {
  asio::post(executor, std::move(job));
}

Task<> sleep_for(Clock::duration duration) {
  Notifier never;
  co_await never.wait(Clock::now() + duration);
}

struct Notifier::Waiter {
  asio::steady_timer timer;
  bool notified = false;
};

Task<bool> Notifier::wait(Clock::time_point deadline) {
  const Executor executor = co_await asio::this_coro::executor;
  Waiter waiter{asio::steady_timer(executor, deadline)};
  const auto place = waiters_.insert(waiters_.end(), &waiter);
  co_await waiter.timer.async_wait(asio::as_tuple(asio::use_awaitable));
  if (!waiter.notified) waiters_.erase(place);
  co_return waiter.notified;
}

void Notifier::notify_all() {
  for (Waiter* waiter : waiters_) {
    waiter->notified = true;
    waiter->timer.cancel();
  }
  waiters_.clear();
}

Task<Turnstile::Pass> Turnstile::enter() {
  if (free_ > 0) {
    --free_;
  } else {
    Notifier admitted;
    queue_.push_back(&admitted);
    co_await admitted.wait();
  }
  co_return Pass(*this);
}

void Turnstile::leave() {
  if (queue_.empty()) {
    ++free_;
    return;
  }
  queue_.front()->notify_all();
  queue_.pop_front();
}

struct Workers::Threads : asio::thread_pool {
  using thread_pool::thread_pool;
};

Workers::Workers(size_t threads) : threads_(std::make_unique<Threads>(threads)) {}

Workers::~Workers() = default;

Task<> Workers::run(std::function<void()> job) {
  const Executor executor = threads_->get_executor();
  co_await asio::co_spawn(executor, call_job(job), asio::use_awaitable);
}

void Workers::discard(std::shared_ptr<void> object) {
  asio::post(*threads_, [held = std::move(object)] {});
}

}  // namespace forkd
