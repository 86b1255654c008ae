#include "forkd/timeouts.h"

namespace forkd::daemon {

Timeouts::Timeouts(const Executor& executor, SandboxTable& table, Lifecycle& lifecycle) : lifecycle_(lifecycle) {
  table.observe([this](proto::Event::Kind, const SandboxPtr& sandbox) { follow(sandbox); });
  spawn(executor, run());
}

void Timeouts::follow(const SandboxPtr& sandbox) {
  if (const auto known = times_.extract(sandbox->id())) by_time_.erase({known.mapped(), known.key()});
  const uint64_t time = sandbox->description.expires_unix_ns();
  const bool is_there_already =
      sandbox->state() == proto::Sandbox::PAUSED && sandbox->options.on_timeout() == proto::ON_TIMEOUT_PAUSE;
  if (time == 0 || is_there_already) return;
  times_[sandbox->id()] = time;
  const auto place = by_time_.emplace(std::pair(time, sandbox->id()), sandbox).first;
  if (place == by_time_.begin()) changed_.notify_all();
}

Task<> Timeouts::run() {
  // Times are the wall clock's, so that they hold across a restart, and that clock can be set.
  constexpr std::chrono::nanoseconds longest_wait = std::chrono::seconds(10);
  const Executor executor = co_await asio::this_coro::executor;
  for (;;) {
    while (by_time_.empty()) co_await changed_.wait();
    const std::chrono::nanoseconds left(by_time_.begin()->first.first - unix_time_ns());
    if (left.count() > 0) {
      co_await changed_.wait(Clock::now() + std::min(left, longest_wait));
      continue;
    }
    const SandboxPtr sandbox = by_time_.extract(by_time_.begin()).mapped();
    times_.erase(sandbox->id());
    spawn(executor, expire(sandbox));
  }
}

Task<> Timeouts::expire(SandboxPtr sandbox) {
  const std::string reason = "its time ran out";
  if (sandbox->options.on_timeout() == proto::ON_TIMEOUT_PAUSE) {
    co_await lifecycle_.pause_or_remove(sandbox, proto::Sandbox::TIMEOUT, reason);
  } else {
    co_await lifecycle_.remove(sandbox, proto::Sandbox::TIMEOUT, reason);
  }
}

}  // namespace forkd::daemon
