#include "guest-init/runtime/event_loop.h"

#include <sys/epoll.h>

#include <algorithm>

#include "base/error.h"

namespace forkd::guest {
namespace {

timespec time_until(Clock::time_point deadline) {
  const auto left = std::max(deadline - Clock::now(), Clock::duration::zero());
  const auto seconds = std::chrono::floor<std::chrono::seconds>(left);
  return {.tv_sec = seconds.count(), .tv_nsec = std::chrono::nanoseconds(left - seconds).count()};
}

}  // namespace

EventLoop::EventLoop() : epoll_(check(::epoll_create1(EPOLL_CLOEXEC), "create an epoll instance")) {}

void EventLoop::run_once() {
  timespec limit{};
  if (!deadlines_.empty()) limit = time_until(deadlines_.begin()->first);

  // The kernel moves a descriptor that it has reported to the back of its list, so busy ones take turns.
  epoll_event event{};
  const int count = ::epoll_pwait2(epoll_.get(), &event, 1, deadlines_.empty() ? nullptr : &limit, nullptr);
  if (count < 0 && errno != EINTR) check(count, "wait for events");
  if (count > 0) static_cast<Watch*>(event.data.ptr)->on_ready_();

  if (!deadlines_.empty() && deadlines_.begin()->first <= Clock::now()) {
    Timer* due = deadlines_.begin()->second;
    due->stop();
    due->on_due_();
  }
}

Watch::Watch(EventLoop& loop, For direction, Callback on_ready)
    : loop_(loop), direction_(direction), on_ready_(std::move(on_ready)) {}

void Watch::start(int fd) {
  if (fd_ >= 0) return;
  epoll_event event{.events = direction_ == For::reading ? EPOLLIN : EPOLLOUT, .data = {.ptr = this}};
  check(::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watch a descriptor");
  fd_ = fd;
}

void Watch::stop() {
  if (fd_ >= 0) ::epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, std::exchange(fd_, -1), nullptr);
}

Timer::Timer(EventLoop& loop, Callback on_due) : loop_(loop), on_due_(std::move(on_due)) {}

void Timer::start(Clock::duration delay) {
  stop();
  entry_ = loop_.deadlines_.emplace(Clock::now() + delay, this);
}

void Timer::stop() {
  if (entry_) loop_.deadlines_.erase(*entry_);
  entry_.reset();
}

}  // namespace forkd::guest
