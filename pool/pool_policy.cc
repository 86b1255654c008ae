#include "pool/pool_policy.h"

#include <algorithm>

namespace forkd::pool {

bool Demand::note_request(const std::string& name, const std::string& snapshot_id, const std::string& group,
                          TimePoint now) {
  Request& latest = latest_[{name, group}];
  const bool repeated = latest.snapshot_id == snapshot_id && now - latest.at < options_.automatic_idle;
  latest.snapshot_id = snapshot_id;
  latest.at = now;
  return repeated;
}

std::map<std::string, Demand::TimePoint> Demand::groups_of(const std::string& name, const std::string& snapshot_id,
                                                           TimePoint now) const {
  std::map<std::string, TimePoint> groups;
  for (const auto& [key, request] : latest_) {
    if ((key.first != name && request.snapshot_id != snapshot_id) || now - request.at >= options_.group_idle) continue;
    TimePoint& last = groups[key.second];
    last = std::max(last, request.at);
  }
  return groups;
}

void Demand::forget_old_requests(TimePoint now) {
  const auto memory = std::max(options_.automatic_idle, options_.group_idle);
  std::erase_if(latest_, [&](const auto& entry) { return now - entry.second.at >= memory; });
}

// Automatic pools grow up to a quarter of the spare memory, and to as many VMs as there is still room for. They shrink
// only at twice that, or each VM that went would make room for its own successor.
bool may_park(const ParkingRoom& room, uint64_t cache_bytes, bool automatic) {
  const int64_t left = room.spare_bytes - static_cast<int64_t>(cache_bytes);
  if (!automatic) return left > 0 && room.spare_vms > 0;
  return left > 4 * room.automatic_bytes && room.spare_vms > room.automatic_vms;
}

bool automatic_pools_must_shrink(const ParkingRoom& room) {
  return room.spare_bytes < 2 * room.automatic_bytes || 2 * room.spare_vms < room.automatic_vms;
}

}  // namespace forkd::pool
