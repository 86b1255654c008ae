#pragma once

#include <vector>

#include "base/async/workers.h"
#include "forkd/host/disk_ledger.h"
#include "forkd/host/gate.h"
#include "forkd/host/journal.h"
#include "forkd/snapshots/drafts.h"
#include "forkd/volumes/catalog.h"
#include "pool/warm_pools.h"

namespace forkd::daemon {

// All that sandboxes are made from: snapshots, their pages, shells, warm pools, volumes, and the room for them.
struct Host {
  Host(const Executor& event_loop, Settings daemon_settings);

  std::vector<proto::HostFeature> features() const;
  // The caller fills in the fields that depend on its tenant.
  proto::Status status() const;

  const Executor executor;
  const Settings settings;
  Journal journal;
  snapshot::Store store;
  snapshot::PageServer pages;
  Workers workers;
  Metrics metrics;
  Tenants tenants;
  volumes::Catalog volumes{settings.state_dir, workers};
  pool::CoreGuard cores{settings.share_cores};
  Gate gate;
  DiskLedger disk;
  pool::Cgroups cgroups;
  pool::Foreground foreground;
  pool::ShellStock shells;
  pool::Launcher launcher;
  pool::WarmPools pools;
  Drafts drafts;
};

}  // namespace forkd::daemon
