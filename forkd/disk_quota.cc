#include "forkd/disk_quota.h"

namespace forkd::daemon {

Task<uint64_t> measure_disk_use(Host& host, const SandboxTable& table, const Tenant& tenant, pool::SnapshotPtr added) {
  std::vector<std::string> snapshot_ids = host.drafts.ids_of(tenant.name);
  if (added) snapshot_ids.push_back(added->id());
  uint64_t bytes = 0;
  for (const auto& [id, sandbox] : table.of_tenant(tenant)) {
    bytes += sandbox->description.written_disk_bytes();
    snapshot_ids.push_back(sandbox->base ? sandbox->base->id() : sandbox->paused_snapshot_id);
  }
  std::ranges::sort(snapshot_ids);
  snapshot_ids.erase(std::unique(snapshot_ids.begin(), snapshot_ids.end()), snapshot_ids.end());
  co_await host.workers.run([&] { bytes += host.store.private_bytes(tenant.name, snapshot_ids); });
  bytes += host.volumes.charged_bytes(tenant.name);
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

Task<> require_room_for_volumes(Host& host, const SandboxTable& table, const Tenant& tenant, uint64_t bytes) {
  const uint64_t room = co_await require_disk_room(host, table, tenant);
  const pool::Capacity& capacity = host.gate.admission().capacity();
  const uint64_t available = capacity.reading.available_disk_bytes;
  const uint64_t promised = capacity.disk_reserve_bytes() + host.volumes.unwritten_bytes();
  const uint64_t left = std::min(room, available - std::min(available, promised));
  if (bytes <= left) co_return;
  fail(ErrorCode::exhausted, "that takes ", format_size(bytes), " of disk, and ", format_size(left),
       " is left for you; each volume counts at its full size");
}

}  // namespace forkd::daemon
