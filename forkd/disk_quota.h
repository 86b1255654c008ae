#pragma once

#include "forkd/host.h"
#include "forkd/sandbox_table.h"

namespace forkd::daemon {

// Adds up what a tenant has on disk, and tells the gate: the layers that only its snapshots, its sandboxes and
// `added` need, and what its running guests have written.
Task<uint64_t> measure_disk_use(Host& host, const SandboxTable& table, const Tenant& tenant,
                                pool::SnapshotPtr added = nullptr);

// How much more the tenant may store, within its quota and the host's reserve. Refuses if that is nothing.
Task<uint64_t> require_disk_room(Host& host, const SandboxTable& table, const Tenant& tenant,
                                 pool::SnapshotPtr added = nullptr);

}  // namespace forkd::daemon
