#pragma once

#include "forkd/host/gate.h"

namespace forkd::daemon {

// What the host offers, and how full it is. Any thread may ask.
struct HostStatus {
  std::vector<proto::HostFeature> features() const;
  // The caller fills in the fields that depend on its tenant.
  proto::Status describe() const;

  const Gate& gate;
  const pool::WarmPools& pools;
  const pool::ShellStock& shells;
  const snapshot::PageServer& pages;
  const pool::Cgroups& cgroups;
  const pool::CoreGuard& cores;
  bool emulated = false;
};

}  // namespace forkd::daemon
