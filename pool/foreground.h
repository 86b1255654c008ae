#pragma once

#include <algorithm>
#include <set>
#include <thread>

#include "base/async/task.h"

namespace forkd::pool {

// How many shells, and how many parked VMs of a pool, may be built at once. The other half of the CPUs is for clients.
// Within this limit, as many are built at once as were taken during the time that one takes to build.
inline size_t refills_at_once() {
  static const size_t count = std::max(std::thread::hardware_concurrency() / 2, 1U);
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

// Each event loop has a busy spell of its own. A hold lasts for as long as a client waits, and must end on its loop.
using RefillHold = std::shared_ptr<void>;
RefillHold hold_refills();
Task<> give_way_to_clients();

}  // namespace forkd::pool
