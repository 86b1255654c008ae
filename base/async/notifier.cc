#include "base/async/notifier.h"

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace forkd {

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

}  // namespace forkd
