#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "base/fd.h"

namespace forkd::guest {

using Clock = std::chrono::steady_clock;
using Callback = std::function<void()>;

class Timer;

class EventLoop {
 public:
  EventLoop();

  // Sleeps until there is work, then serves at most one descriptor and one timer. Because no batch of events is
  // held, a callback may stop or destroy any other watch or timer.
  void run_once();

 private:
  friend class Timer;
  friend class Watch;
  using Deadlines = std::multimap<Clock::time_point, Timer*>;

  Fd epoll_;
  Deadlines deadlines_;
};

// Calls back for as long as a descriptor is ready, has hung up or has failed. Stop it before closing the descriptor:
// a child that has yet to exec keeps the file, and with it the registration, alive.
class Watch {
 public:
  enum class For : uint8_t { reading, writing };

  Watch(EventLoop& loop, For direction, Callback on_ready);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { stop(); }

  // Starting a watch that runs, or stopping one that does not, has no effect.
  void start(int fd);
  void stop();

 private:
  friend class EventLoop;

  EventLoop& loop_;
  For direction_;
  Callback on_ready_;
  int fd_ = -1;
};

// Calls back once for each start.
class Timer {
 public:
  Timer(EventLoop& loop, Callback on_due);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { stop(); }

  void start(Clock::duration delay);
  void stop();

 private:
  friend class EventLoop;

  EventLoop& loop_;
  Callback on_due_;
  std::optional<EventLoop::Deadlines::iterator> entry_;
};

}  // namespace forkd::guest
