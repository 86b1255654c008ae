#include "forkd/host/host.h"

#include <thread>

#include "base/descriptor_limit.h"
#include "forkd/fleet/node_tag.h"
#include "proto/wire_limits.h"

namespace forkd::daemon {
namespace {

// Most of a worker's time goes to waiting for the disk.
size_t worker_count() {
  return std::clamp<size_t>(size_t{2} * std::thread::hardware_concurrency(), 4, 64);
}

// How many VMs the daemon has descriptors for, with a quarter left for clients, snapshots and shells. A fork takes four
// or five. A resumed one may take a sixth out of that quarter, for its own cache.
uint32_t vms_within_descriptor_limit() {
  constexpr rlim_t per_vm = 5, for_itself = 64;
  const rlim_t usable = std::min<rlim_t>(descriptor_limit().rlim_cur, UINT32_MAX) * 3 / 4;
  return std::max(usable - std::min(usable, for_itself), per_vm) / per_vm;
}

pool::HostLimits within_descriptor_limit(pool::HostLimits limits) {
  limits.sandboxes = std::min(limits.sandboxes, vms_within_descriptor_limit());
  return limits;
}

std::vector<std::string> base_snapshot_ids(const Journal& journal) {
  std::vector<std::string> ids;
  for (const auto& entry : journal.entries()) {
    if (journal.from_this_boot(entry)) ids.push_back(entry.base_snapshot_id());
  }
  return ids;
}

proto::HostFeature feature(const std::string& name, const std::string& problem) {
  proto::HostFeature result;
  result.set_name(name);
  result.set_available(problem.empty());
  result.set_detail(printable(problem));
  return result;
}

}  // namespace

Host::Host(const Executor& event_loop, Settings daemon_settings)
    : executor(event_loop),
      settings(std::move(daemon_settings)),
      journal(settings.state_dir),
      store(settings.state_dir, snapshot::Store::default_history, base_snapshot_ids(journal)),
      pages(settings.pages),
      workers(worker_count()),
      tenants(settings, workers),
      gate(executor, within_descriptor_limit(settings.limits), metrics, pools, cores),
      disk(settings.state_dir, volumes, gate.admission().capacity(), worker_count()),
      cgroups(settings.cgroups, settings.state_dir),
      shells(executor, workers, foreground, cgroups, settings.shells_per_shape, settings.state_dir,
             cores.uses_core_scheduling()),
      launcher(shells, foreground, pages, settings.fleet.listen.empty() ? "" : fleet::node_tag(settings.fleet.name)),
      pools(executor, launcher, foreground, store, pages, workers, gate.admission(),
            {settings.state_dir + "/pools", settings.pools, vms_within_descriptor_limit(),
             [this](const std::string& tenant) { return tenants.named(tenant).sharing_group; },
             [this](const std::string& group) { return !cores.refusal_for(group); }}) {}

std::vector<proto::HostFeature> Host::features() const {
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

proto::Status Host::status() const {
  const pool::Admission& admission = gate.admission();
  const pool::Capacity& capacity = admission.capacity();
  proto::Status result;
  result.set_version(FORKD_VERSION);
  result.set_api_version(api_version);
  result.set_emulated(settings.inside_emulated_host);
  result.set_host_cpus(capacity.reading.cpus);
  result.set_host_memory_bytes(capacity.reading.memory_bytes);
  result.set_available_memory_bytes(capacity.reading.available_memory_bytes);
  result.set_available_disk_bytes(capacity.reading.available_disk_bytes);
  result.set_parked(pools.totals().vms);
  result.set_automatic_parked(pools.totals(true).vms);
  result.set_shells(shells.ready_count());
  result.set_cache_bytes(pages.statistics().cache_bytes);
  result.set_headroom_bytes(std::max<int64_t>(capacity.headroom_bytes(admission.held().memory_bytes), 0));
  result.set_max_sandboxes(capacity.limits.sandboxes);
  const uint64_t stop_bytes = capacity.reading.stop_bytes;
  result.set_stop_needs_bytes(stop_bytes);
  result.set_stop_lacks_bytes(stop_bytes - std::min(stop_bytes, disk.room_bytes(Spender::daemon)));
  result.set_queued(admission.queued());
  result.set_private_memory_bytes(capacity.reading.private_bytes);
  for (auto& found : features()) *result.add_features() = std::move(found);
  return result;
}

}  // namespace forkd::daemon
