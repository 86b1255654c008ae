#pragma once

#include <vector>

#include "forkd/settings.h"
#include "pool/warm_pools.h"

namespace forkd::daemon {

// All that sandboxes are made from: snapshots, their pages, shells and warm pools.
struct Host {
  Host(const Executor& executor, Settings daemon_settings);

  // Like Store::resolve(), but only a snapshot that is not open yet costs a trip to a worker.
  Task<pool::SnapshotPtr> resolve(std::string name);
  // Durably points the name at the snapshot, and lets the pools follow.
  Task<proto::Snapshot> publish(pool::SnapshotPtr snapshot, std::string name);

  std::vector<proto::HostFeature> features() const;
  // But for the number of sandboxes.
  proto::Status status() const;

  const Settings settings;
  snapshot::Store store;
  snapshot::PageServer pages;
  Workers workers;
  pool::Foreground foreground;
  pool::ShellStock shells;
  pool::Launcher launcher;
  pool::WarmPools pools;
};

}  // namespace forkd::daemon
