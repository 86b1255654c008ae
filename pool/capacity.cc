#include "pool/capacity.h"

#include <algorithm>

#include "base/units.h"

namespace forkd::pool {
namespace {

constexpr uint64_t reserve_divisor = 20;

int64_t difference(uint64_t left, uint64_t right) {
  return static_cast<int64_t>(left) - static_cast<int64_t>(right);
}

}  // namespace

uint64_t Capacity::host_reserve_bytes() const {
  // A very small host must keep something to run guests in.
  const uint64_t least = std::min(256 * mib, reading.memory_bytes / 4);
  return limits.host_reserve_bytes.value_or(std::max(least, reading.memory_bytes / reserve_divisor));
}

uint64_t Capacity::disk_reserve_bytes() const {
  return limits.disk_reserve_bytes.value_or(std::min(gib, reading.disk_bytes / reserve_divisor));
}

uint64_t Capacity::usable_bytes() const {
  const uint64_t beyond_reserve = reading.memory_bytes - std::min(reading.memory_bytes, host_reserve_bytes());
  return std::min(beyond_reserve, limits.memory_bytes.value_or(beyond_reserve));
}

int64_t Capacity::free_bytes() const {
  return std::min(difference(reading.available_memory_bytes, host_reserve_bytes()),
                  difference(usable_bytes(), reading.private_bytes + reading.cache_bytes));
}

int64_t Capacity::spare_bytes(uint64_t guest_bytes) const {
  return free_bytes() - static_cast<int64_t>(reading.promised_bytes) -
         static_cast<int64_t>(limits.growth_reserve * static_cast<double>(guest_bytes));
}

int64_t Capacity::headroom_bytes(uint64_t guest_bytes) const {
  return spare_bytes(guest_bytes) + static_cast<int64_t>(reading.reclaimable_bytes);
}

Shortage Capacity::shortage(uint64_t guest_bytes) const {
  if (free_bytes() < difference(memory_floor_bytes(), host_reserve_bytes())) return Shortage::pause_busy;
  if (free_bytes() < 0) return Shortage::pause_idle;
  return spare_bytes(guest_bytes) < 0 || under_pressure() ? Shortage::drop_spares : Shortage::none;
}

bool Capacity::holds_disks(uint64_t written_bytes, uint64_t mean_written_bytes) const {
  // A tenant that has taken less than is left did not cause the shortage, which may be another program's doing.
  if (written_bytes <= reading.available_disk_bytes) return false;
  // Those over their share stop short of the reserve, so that the others can still create and commit.
  return written_bytes >= mean_written_bytes ? disk_is_short()
                                             : reading.available_disk_bytes < disk_reserve_bytes() / 2;
}

std::chrono::milliseconds Capacity::time_to_next_look() const {
  constexpr int64_t bytes_per_cpu_ms = 2 * mib, shortest_ms = 20, longest_ms = 1000;
  const int64_t room = std::min(free_bytes(), difference(reading.available_disk_bytes, disk_reserve_bytes()));
  return std::chrono::milliseconds(std::clamp(room / (bytes_per_cpu_ms * reading.cpus), shortest_ms, longest_ms));
}

}  // namespace forkd::pool
