#include "pool/victims.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace forkd::pool {

std::optional<size_t> choose_victim(std::span<const Resident> residents) {
  if (residents.empty()) return std::nullopt;
  std::map<std::string_view, uint64_t> held;
  for (const Resident& each : residents) held[each.tenant] += each.bytes;
  const auto rank = [&](const Resident& each) {
    return std::tuple(held.at(each.tenant), each.tenant, each.can_be_paused, each.bytes);
  };
  return std::ranges::max_element(residents, {}, rank) - residents.begin();
}

}  // namespace forkd::pool
