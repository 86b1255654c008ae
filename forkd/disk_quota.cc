#include "forkd/disk_quota.h"

namespace forkd::daemon {

Task<uint64_t> measure_disk_use(Host& host, const SandboxTable& table, const Tenant& tenant, pool::SnapshotPtr added) {
  std::vector<std::string> snapshot_ids;
  if (added) snapshot_ids.push_back(added->id());
  uint64_t bytes = 0;
  for (const auto& [id, sandbox] : table.living()) {
    if (&sandbox->tenant != &tenant) continue;
    bytes += sandbox->description.written_disk_bytes();
    snapshot_ids.push_back(sandbox->base ? sandbox->base->id() : sandbox->paused_snapshot_id);
  }
  std::ranges::sort(snapshot_ids);
  snapshot_ids.erase(std::unique(snapshot_ids.begin(), snapshot_ids.end()), snapshot_ids.end());
  co_await host.workers.run([&] { bytes += host.store.private_bytes(tenant.name, snapshot_ids); });
  if (!added) host.gate.observe_disk(tenant, bytes);
  co_return bytes;
}

Task<uint64_t> require_disk_room(Host& host, const SandboxTable& table, const Tenant& tenant, pool::SnapshotPtr added) {
  const pool::Capacity& capacity = host.gate.admission().capacity();
  const uint64_t available = capacity.reading.available_disk_bytes, reserve = capacity.disk_reserve_bytes();
  if (available <= reserve) host.gate.refuse(pool::host_disk_refusal(reserve));
  if (!tenant.quota.disk_bytes) co_return available - reserve;
  const uint64_t used = co_await measure_disk_use(host, table, tenant, std::move(added));
  if (used >= *tenant.quota.disk_bytes) host.gate.refuse(pool::tenant_disk_refusal(*tenant.quota.disk_bytes, used));
  co_return std::min(available - reserve, *tenant.quota.disk_bytes - used);
}

}  // namespace forkd::daemon
