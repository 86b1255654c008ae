#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

namespace forkd::test {

// Only a fault should reach it, even on the emulated host of a busy machine.
constexpr std::chrono::seconds hang_limit{120};

// Whether the condition comes to hold within hang_limit.
inline bool eventually(const std::function<bool()>& condition) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + hang_limit;
  for (Clock::time_point asked = Clock::now(); !condition(); asked = Clock::now()) {
    if (asked > deadline) return false;
    // A costly condition must leave time for what it waits for.
    std::this_thread::sleep_for(std::clamp<Clock::duration>(2 * (Clock::now() - asked), std::chrono::milliseconds(5),
                                                            std::chrono::milliseconds(100)));
  }
  return true;
}

}  // namespace forkd::test
