#pragma once

#include "forkd/sandbox/lifecycle.h"

namespace forkd::daemon {

// Takes over what the last daemon left: paused sandboxes from their pins, and running ones from its journal. A VM that
// cannot be adopted is killed, and its sandbox is shown as ended.
struct Recovery {
  // Call it once, before the loops run.
  void run() const;

  const Loops& loops;
  Journal& journal;
  SandboxTable& table;
  const Directory& directory;
  Lifecycle& lifecycle;
  Tenants& tenants;
  Gate& gate;
  volumes::Catalog& volumes;
  snapshot::Store& store;
  snapshot::PageServer& pages;
  pool::Cgroups& cgroups;
  Workers& workers;
};

}  // namespace forkd::daemon
