#pragma once

#include <algorithm>
#include <chrono>

namespace forkd::audit {

// How much a guest may add to the log: a minute's worth at once, and from then on at that rate. It can go into debt.
class Budget {
 public:
  using Time = std::chrono::steady_clock::time_point;
  explicit Budget(uint64_t bytes_per_minute) : bytes_per_minute_(static_cast<double>(bytes_per_minute)) {}

  // Zero if there is something left.
  Time::duration wait(Time now) const { return std::max(paid_off_, now + minute) - (now + minute); }
  void spend(Time now, size_t bytes) {
    const auto cost = minute * (static_cast<double>(bytes) / bytes_per_minute_);
    paid_off_ = std::max(paid_off_, now) + std::chrono::ceil<Time::duration>(cost);
  }

 private:
  static constexpr std::chrono::minutes minute{1};

  double bytes_per_minute_;
  Time paid_off_;  // When all that was spent will have been earned back.
};

}  // namespace forkd::audit
