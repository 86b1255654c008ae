#include "forkd/host/disk_quota.h"

namespace forkd::daemon {

uint64_t DiskQuota::used_bytes(const Tenant& tenant, const snapshot::Snapshot* added) const {
  Holdings holdings = holdings_of_(tenant);
  std::vector<std::string>& ids = holdings.snapshot_ids;
  if (added != nullptr) ids.push_back(added->id());
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return holdings.other_bytes + store_.private_bytes(tenant.name, ids);
}

void DiskQuota::require_reserve_intact() {
  const pool::Capacity capacity = gate_.capacity();
  if (capacity.reading.available_disk_bytes > capacity.disk_reserve_bytes()) return;
  gate_.refuse(pool::host_disk_refusal(capacity.disk_reserve_bytes()));
}

Task<uint64_t> DiskQuota::require_room(const Tenant& tenant, pool::SnapshotPtr added) {
  uint64_t room = 0, used = 0;
  co_await run_blocking([&] { room = ledger_.room_bytes(Spender::tenant); });
  // What has been written already took its room then.
  if (room == 0 && !added) gate_.refuse(pool::host_disk_refusal(gate_.capacity().disk_reserve_bytes()));
  if (!tenant.quota.disk_bytes) co_return room;
  co_await workers_.run([&] { used = used_bytes(tenant, added.get()); });
  if (!added) gate_.observe_disk(tenant, used);
  if (used >= *tenant.quota.disk_bytes) gate_.refuse(pool::tenant_disk_refusal(*tenant.quota.disk_bytes, used));
  co_return std::min(room, *tenant.quota.disk_bytes - used);
}

Task<> DiskQuota::require_room_for_volumes(const Tenant& tenant, uint64_t bytes) {
  const uint64_t left = co_await require_room(tenant);
  if (bytes <= left) co_return;
  fail(ErrorCode::exhausted, "that takes ", format_size(bytes), " of disk, and ", format_size(left),
       " is left for you; each volume counts at its full size");
}

}  // namespace forkd::daemon
