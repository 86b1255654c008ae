#include "forkd/sandbox/timeouts.h"

#include <spdlog/spdlog.h>

namespace forkd::daemon {

Timeouts::Timeouts(const Executor& executor, SandboxTable& table, Lifecycle& lifecycle) : lifecycle_(lifecycle) {
  table.observe([this](proto::Event::Kind, const SandboxPtr& sandbox) { follow(sandbox); });
  spawn(executor, run());
}

void Timeouts::follow(const SandboxPtr& sandbox, uint64_t not_before_unix_ns) {
  if (const auto known = times_.extract(sandbox->id())) by_time_.erase({known.mapped(), known.key()});
  const bool is_there_already =
      sandbox->state() == proto::Sandbox::PAUSED && sandbox->options.on_timeout() == proto::ON_TIMEOUT_PAUSE;
  if (sandbox->description.expires_unix_ns() == 0 || is_there_already) return;
  const uint64_t time = std::max(sandbox->description.expires_unix_ns(), not_before_unix_ns);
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
  if (sandbox->options.on_timeout() != proto::ON_TIMEOUT_PAUSE) {
    co_return co_await lifecycle_.remove(sandbox, proto::Sandbox::TIMEOUT, "its time ran out");
  }
  const bool is_retry = sandbox->halted;
  const auto start = Clock::now();
  try {
    co_await lifecycle_.pause(sandbox, proto::Sandbox::TIMEOUT);
  } catch (const std::exception& error) {
    if (sandbox->removed || !sandbox->vm) co_return;
    if (!is_retry) spdlog::warn("sandbox {} has timed out, and stands frozen: {}", sandbox->id(), error.what());
    // An attempt may write all of its memory before it fails, so attempts take at most a fifth of the time.
    const std::chrono::nanoseconds rest = is_retry ? 4 * (Clock::now() - start) : Clock::duration();
    follow(sandbox, unix_time_ns() + std::max<std::chrono::nanoseconds>(rest, std::chrono::seconds(1)).count());
  }
}

}  // namespace forkd::daemon
