#pragma once

#include <algorithm>
#include <cstdint>

namespace forkd {

// How many event loops the daemon runs by default on a host with so many CPUs.
constexpr uint32_t default_loop_count(uint32_t cpus) {
  constexpr uint32_t most = 32;
  return std::clamp(cpus / 2, 1U, most);
}

}  // namespace forkd
