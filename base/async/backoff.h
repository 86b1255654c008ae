#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace forkd {

// Pauses that double after each failure in a row.
class Backoff {
 public:
  using Duration = std::chrono::steady_clock::duration;

  Duration next() { return std::exchange(pause_, std::min(pause_ * 2, longest)); }
  void reset() { pause_ = shortest; }

 private:
  static constexpr Duration shortest = std::chrono::milliseconds(50);
  static constexpr Duration longest = std::chrono::seconds(30);
  Duration pause_ = shortest;
};

}  // namespace forkd
