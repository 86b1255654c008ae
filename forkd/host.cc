#include "forkd/host.h"

#include <spdlog/spdlog.h>
#include <sys/statvfs.h>

#include <thread>

#include "base/file.h"
#include "base/proc_fields.h"
#include "proto/wire_limits.h"

namespace forkd::daemon {
namespace {

// Most of a worker's time goes to waiting for the disk.
size_t worker_count() {
  return std::clamp<size_t>(size_t{2} * std::thread::hardware_concurrency(), 4, 64);
}

proto::HostFeature feature(const std::string& name, const std::string& problem) {
  proto::HostFeature result;
  result.set_name(name);
  result.set_available(problem.empty());
  result.set_detail(problem);
  return result;
}

}  // namespace

Host::Host(const Executor& executor, Settings daemon_settings)
    : settings(std::move(daemon_settings)),
      store(settings.state_dir),
      pages(settings.pages),
      workers(worker_count()),
      shells(executor, workers, foreground, settings.shells_per_shape, settings.state_dir),
      launcher(shells, foreground, pages),
      pools(executor, launcher, foreground, store, workers, settings.state_dir + "/pools") {}

Task<pool::SnapshotPtr> Host::resolve(std::string name) {
  pool::SnapshotPtr snapshot = store.find_open(name);
  if (!snapshot) co_await workers.run([&] { snapshot = store.resolve(name); });
  co_return snapshot;
}

Task<proto::Snapshot> Host::publish(pool::SnapshotPtr snapshot, std::string name) {
  co_await workers.run([&] { store.tag(snapshot, name); });
  pools.names_changed();
  spdlog::info("{} is now snapshot {}", name, snapshot->id());
  co_return store.inspect(snapshot->id());
}

std::vector<proto::HostFeature> Host::features() const {
  const std::string& io_uring_problem = pages.io_uring_problem();
  std::vector found{
      feature("userfaultfd", shells.host().userfaultfd()
                                 ? ""
                                 : "a snapshot is loaded whole before its first fork; give the daemon's user read "
                                   "and write access to /dev/userfaultfd"),
      feature("io_uring",
              io_uring_problem.empty() ? "" : cat("snapshots are read with plain reads: ", io_uring_problem))};
  for (const auto& layer : shells.host().jail()) {
    found.push_back(feature(cat("jail: ", layer.name()), layer.missing_because()));
  }
  return found;
}

proto::Status Host::status() const {
  const std::string meminfo = read_file("/proc/meminfo");
  struct statvfs disk{};
  check(::statvfs(settings.state_dir.c_str(), &disk), "examine ", settings.state_dir);

  proto::Status result;
  result.set_version(FORKD_VERSION);
  result.set_api_version(api_version);
  result.set_emulated(settings.emulated);
  result.set_host_cpus(std::thread::hardware_concurrency());
  result.set_host_memory_bytes(proc_field(meminfo, "MemTotal") * kib);
  result.set_available_memory_bytes(proc_field(meminfo, "MemAvailable") * kib);
  result.set_available_disk_bytes(disk.f_bavail * disk.f_frsize);
  result.set_parked(pools.parked_count());
  result.set_shells(shells.ready_count());
  result.set_cache_bytes(pages.statistics().cache_bytes);
  for (auto& found : features()) *result.add_features() = std::move(found);
  return result;
}

}  // namespace forkd::daemon
