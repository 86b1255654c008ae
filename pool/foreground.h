#pragma once

#include <algorithm>
#include <set>
#include <thread>

#include "base/async/notifier.h"

namespace forkd::pool {

// How many shells, and how many parked VMs, may be built at once. The other half of the CPUs is for clients.
inline size_t refills_at_once() {
  constexpr size_t most = 8;
  static const size_t count = std::clamp<size_t>(std::thread::hardware_concurrency() / 2, 1, most);
  return count;
}

// Tells refills how long to keep out of the way of the launches and first commands that clients wait for.
class BusySpell {
 public:
  // A refill waits no longer than this, so neither a long command nor steady demand empties the stock.
  static constexpr Clock::duration longest = std::chrono::milliseconds(10);
  // For a client to read a reply and send its first command.
  static constexpr Clock::duration grace = std::chrono::microseconds(300);

  void begin(Clock::time_point now);
  void end(Clock::time_point began, Clock::time_point now);
  Clock::time_point refills_from() const { return std::min(quiet_from(), first_began_ + longest); }

 private:
  Clock::time_point quiet_from() const;

  std::multiset<Clock::time_point> under_way_;  // When each began.
  Clock::time_point first_began_;
  Clock::time_point last_ended_;
};

// Copies share one state.
class Foreground {
 public:
  // Lasts for as long as a client waits. It may outlive the Foreground.
  using Hold = std::shared_ptr<void>;
  Hold hold();

  Task<> give_way() const;

 private:
  struct State {
    BusySpell spell;
    Notifier released;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace forkd::pool
