#include "bench/plan/memory_meter.h"

#include <algorithm>

namespace forkd::bench::plan {

MemoryMeter::MemoryMeter(Site& site)
    : site_(site), empty_(site.read(site.client())), empty_cache_bytes_(site.client().status().cache_bytes()) {}

void MemoryMeter::note_host(const HostReading& full, uint32_t held, MemoryUse& memory) const {
  const proto::Status status = site_.client().status();
  memory.sandboxes = held;
  memory.parked = status.parked();
  memory.shared_bytes = status.cache_bytes();
  if (held == 0) return;
  const auto rise = [](uint64_t from, uint64_t to) { return static_cast<double>(to - std::min(from, to)); };
  const double taken = rise(full.available_bytes, empty_.available_bytes);
  const double each = (taken - rise(empty_cache_bytes_, memory.shared_bytes)) / held;
  memory.host_bytes = each > 0 ? std::optional(each) : std::nullopt;
  memory.tasks = rise(empty_.tasks, full.tasks) / held;
}

void MemoryMeter::note_sandboxes(const Crowd& crowd, const Mix& mix, std::mt19937_64& random, MemoryUse& memory) const {
  constexpr size_t sample_size = 32;
  for (size_t snapshot = 0; snapshot < mix.size(); ++snapshot) {
    std::vector<std::string> ids;
    for (const Visit& visit : crowd.visits()) {
      const bool settled = visit.state != Visit::State::gone && visit.done_ms != never_ms;
      if (settled && visit.snapshot == snapshot) ids.push_back(visit.sandbox);
    }
    std::ranges::shuffle(ids, random);
    ids.resize(std::min(ids.size(), sample_size));
    double private_bytes = 0, disk_bytes = 0;
    for (const std::string& id : ids) {
      const proto::Sandbox sandbox = site_.client().inspect(id);
      private_bytes += static_cast<double>(sandbox.private_memory_bytes()) / static_cast<double>(ids.size());
      disk_bytes += static_cast<double>(sandbox.written_disk_bytes()) / static_cast<double>(ids.size());
    }
    const Guest& guest = mix[snapshot];
    // Short lives can leave none to look at.
    if (ids.empty()) private_bytes = static_cast<double>(guest.private_bytes);
    memory.private_bytes_by_snapshot[guest.share.snapshot] = private_bytes;
    memory.private_bytes += guest.share.fraction * private_bytes;
    memory.disk_bytes += guest.share.fraction * disk_bytes;
  }
  // Something else has freed memory meanwhile, or the fall was too small to show.
  if (memory.host_bytes < memory.private_bytes) memory.host_bytes.reset();
}

}  // namespace forkd::bench::plan
