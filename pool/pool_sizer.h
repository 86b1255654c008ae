#pragma once

#include <chrono>
#include <cstdint>

namespace forkd::pool {

// How many VMs a pool should keep parked: enough for the requests that may arrive while one is being replaced.
class PoolSizer {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;
  using Seconds = std::chrono::duration<double>;

  void note_arrival(TimePoint now);
  void note_refill(Seconds took);

  uint32_t target(TimePoint now, uint32_t min, uint32_t max) const;

 private:
  TimePoint last_arrival_;
  // Arrivals a second, as of the last one. The first follows a rise within a second; the second remembers it.
  double recent_rate_ = 0;
  double peak_rate_ = 0;
  Seconds refill_time_{0};
};

}  // namespace forkd::pool
