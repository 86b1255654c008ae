#include "bench/plan/guard.h"

#include <algorithm>

#include "base/text.h"
#include "base/units.h"
#include "pool/capacity.h"

namespace forkd::bench::plan {

uint64_t memory_floor_bytes(uint64_t host_memory_bytes) {
  return 2 * pool::Capacity{.reading = {.memory_bytes = host_memory_bytes}}.host_reserve_bytes();
}

std::optional<Limit> find_danger(const HostReading& start, const HostReading& now,
                                 std::optional<uint64_t> budget_bytes) {
  constexpr uint64_t disk_floor_bytes = 2 * gib, last_part = 10, spare_tasks_part = 5;
  if (now.available_bytes < memory_floor_bytes(now.memory_bytes)) {
    return Limit{"memory", cat("the host had ", format_size(now.available_bytes), " of memory left")};
  }
  // A daemon can have a tighter limit than its host.
  if (now.headroom_bytes <= start.headroom_bytes / last_part) {
    return Limit{"memory", cat("the daemon had ", format_size(now.headroom_bytes), " of headroom left")};
  }
  if (budget_bytes && now.available_bytes + *budget_bytes < start.available_bytes) {
    return Limit{"memory", cat("the run took more than the ", format_size(*budget_bytes), " of --max-memory")};
  }
  if (now.available_disk_bytes < std::min(disk_floor_bytes, start.available_disk_bytes / 2)) {
    return Limit{"disk", cat("the state folder's disk had ", format_size(now.available_disk_bytes), " left")};
  }
  if (now.tasks > now.most_tasks - now.most_tasks / spare_tasks_part) {
    return Limit{"pids", cat("the host ran ", now.tasks, " of at most ", now.most_tasks, " threads")};
  }
  return std::nullopt;
}

Ceiling find_ceiling(uint32_t room, bool own_daemon, std::optional<uint32_t> asked) {
  constexpr uint32_t spare_part = 10;
  const uint32_t most = room - room / spare_part;
  if (asked && *asked <= most) return {*asked, {"max_sandboxes", cat("--max-sandboxes allows ", *asked, " at once")}};
  if (own_daemon) return {most, {"descriptors", cat("the limit on open files allows ", room, " sandboxes")}};
  return {most,
          {"admission", cat("the daemon's `limits.sandboxes`, or its limit on open files, leaves room for ", room)}};
}

}  // namespace forkd::bench::plan
