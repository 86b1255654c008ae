#include "forkd/host/status.h"

#include "proto/wire_limits.h"

namespace forkd::daemon {
namespace {

proto::HostFeature feature(const std::string& name, const std::string& problem) {
  proto::HostFeature result;
  result.set_name(name);
  result.set_available(problem.empty());
  result.set_detail(printable(problem));
  return result;
}

}  // namespace

std::vector<proto::HostFeature> HostStatus::features() const {
  const std::string& io_uring_problem = pages.io_uring_problem();
  std::vector found{
      feature("userfaultfd", shells.host().userfaultfd()
                                 ? ""
                                 : "a snapshot is loaded whole before its first fork; give the daemon's user read "
                                   "and write access to /dev/userfaultfd"),
      feature("io_uring",
              io_uring_problem.empty() ? "" : cat("snapshots are read with plain reads: ", io_uring_problem))};
  for (const auto& layer : shells.host().jail())
    found.push_back(feature("jail layer " + layer.name(), layer.missing_because()));
  found.push_back(feature("jail layer own cores", cores.problem()));
  found.push_back(feature("jail layer cgroups", cgroups.problem()));
  if (cgroups.problem().empty()) found.push_back(feature("jail layer disk cap", cgroups.disk_problem()));
  return found;
}

proto::Status HostStatus::describe() const {
  const pool::Occupancy host = gate.occupancy();
  const pool::Capacity& capacity = host.capacity;
  proto::Status result;
  result.set_version(FORKD_VERSION);
  result.set_api_version(api_version);
  result.set_emulated(emulated);
  result.set_host_cpus(capacity.reading.cpus);
  result.set_host_memory_bytes(capacity.reading.memory_bytes);
  result.set_available_memory_bytes(capacity.reading.available_memory_bytes);
  result.set_available_disk_bytes(capacity.reading.available_disk_bytes);
  result.set_parked(pools.totals().vms);
  result.set_automatic_parked(pools.totals(true).vms);
  result.set_shells(shells.ready_count());
  result.set_cache_bytes(pages.statistics().cache_bytes);
  result.set_headroom_bytes(std::max<int64_t>(capacity.headroom_bytes(host.held.memory_bytes), 0));
  result.set_max_sandboxes(capacity.limits.sandboxes);
  const uint64_t stop_bytes = capacity.reading.stop_bytes;
  result.set_stop_needs_bytes(stop_bytes);
  result.set_stop_lacks_bytes(stop_bytes - std::min(stop_bytes, capacity.reading.stop_room_bytes));
  result.set_queued(host.queued);
  result.set_private_memory_bytes(capacity.reading.private_bytes);
  for (auto& found : features()) *result.add_features() = std::move(found);
  return result;
}

}  // namespace forkd::daemon
