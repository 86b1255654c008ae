#pragma once

#include "forkd/host/disk_ledger.h"
#include "snapshot/store/store.h"

namespace forkd::daemon {

// Holds tenants to their disk quotas, and all of them to the host's reserve. Any thread may use it.
class DiskQuota {
 public:
  // What a tenant has on disk beyond the snapshots that it has named.
  struct Holdings {
    std::vector<std::string> snapshot_ids;
    uint64_t other_bytes = 0;
  };
  // It runs on a worker.
  using HoldingsOf = std::function<Holdings(const Tenant&)>;

  DiskQuota(Gate& gate, const DiskLedger& ledger, const snapshot::Store& store, Workers& workers,
            HoldingsOf holdings_of)
      : gate_(gate), ledger_(ledger), store_(store), workers_(workers), holdings_of_(std::move(holdings_of)) {}

  // Adds up a tenant's holdings and the layers that only it needs, and tells the gate. It blocks.
  void measure(const Tenant& tenant) { gate_.observe_disk(tenant, used_bytes(tenant, nullptr)); }

  // How much more the tenant may store, once it has `added`. Refuses if that is nothing.
  Task<uint64_t> require_room(const Tenant& tenant, pool::SnapshotPtr added = nullptr);
  // Refuses unless the tenant may store so much more, and the host can, even once all volumes are full.
  Task<> require_room_for_volumes(const Tenant& tenant, uint64_t bytes);
  // Refuses if the host's disk was down to its reserve at the last reading.
  void require_reserve_intact();

 private:
  uint64_t used_bytes(const Tenant& tenant, const snapshot::Snapshot* added) const;

  Gate& gate_;
  const DiskLedger& ledger_;
  const snapshot::Store& store_;
  Workers& workers_;
  const HoldingsOf holdings_of_;
};

}  // namespace forkd::daemon
