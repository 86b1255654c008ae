#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace forkd::pool {

// A running sandbox, on a host that is out of memory.
struct Resident {
  std::string_view tenant;
  uint64_t bytes = 0;
  bool can_be_paused = true;  // Until that has been tried, and has failed.
};

// The position of the one that has to leave memory: the largest of the tenant that holds the most. If that tenant has
// any that can be paused, it is the largest of those.
std::optional<size_t> choose_victim(std::span<const Resident> residents);

}  // namespace forkd::pool
