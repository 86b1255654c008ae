#pragma once

#include "forkd/host/host.h"
#include "forkd/sandbox/table.h"

namespace forkd::daemon {

// Adds up what a tenant has on disk, and tells the gate: the layers that only its snapshots, its sandboxes and
// `added` need, what its running guests have written, and its volumes.
Task<uint64_t> measure_disk_use(Host& host, const SandboxTable& table, const Tenant& tenant,
                                pool::SnapshotPtr added = nullptr);

// How much more the tenant may store, within its quota and the host's reserve. Refuses if that is nothing.
Task<uint64_t> require_disk_room(Host& host, const SandboxTable& table, const Tenant& tenant,
                                 pool::SnapshotPtr added = nullptr);

// Refuses unless the tenant may store so much more, and the host can, even once all volumes are full.
Task<> require_room_for_volumes(Host& host, const SandboxTable& table, const Tenant& tenant, uint64_t bytes);

}  // namespace forkd::daemon
