#include "forkd/host/disk_quota.h"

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
  const uint64_t room = host.disk.room_bytes(Spender::tenant);
  // What has been written already took its room then.
  if (room == 0 && !added)
    host.gate.refuse(pool::host_disk_refusal(host.gate.admission().capacity().disk_reserve_bytes()));
  if (!tenant.quota.disk_bytes) co_return room;
  const uint64_t used = co_await measure_disk_use(host, table, tenant, std::move(added));
  if (used >= *tenant.quota.disk_bytes) host.gate.refuse(pool::tenant_disk_refusal(*tenant.quota.disk_bytes, used));
  co_return std::min(room, *tenant.quota.disk_bytes - used);
}

Task<> require_room_for_volumes(Host& host, const SandboxTable& table, const Tenant& tenant, uint64_t bytes) {
  const uint64_t left = co_await require_disk_room(host, table, tenant);
  if (bytes <= left) co_return;
  fail(ErrorCode::exhausted, "that takes ", format_size(bytes), " of disk, and ", format_size(left),
       " is left for you; each volume counts at its full size");
}

}  // namespace forkd::daemon
