#pragma once

#include "base/async/semaphore.h"
#include "forkd/host/tenants.h"
#include "forkd/snapshots/drafts.h"
#include "pool/warm_pools.h"

namespace forkd::daemon {

bool can_see_name(const Tenant& caller, std::string_view name);

// Snapshots as a tenant sees them. An administrator's names are everyone's. Any other tenant's are stored as
// TENANT@NAME, and hide the public name that is spelled the same. Any loop may use it.
class SnapshotService {
 public:
  struct Uses {
    snapshot::Store& store;
    Workers& workers;
    Tenants& tenants;
    Drafts& drafts;
    pool::Launcher& launcher;
    pool::WarmPools& pools;
    uint64_t build_cache_budget_bytes;  // For each tenant.
  };
  explicit SnapshotService(const Uses& uses) : uses_(uses) {}

  Task<pool::SnapshotPtr> resolve(const Tenant& caller, std::string name);
  // The name as the store has it. For an ID, that is the first name that the caller can see, or empty if there is none.
  std::string full_name(const Tenant& caller, const std::string& name_or_id) const;
  // Leaves out the build cache, unless the request asks for all.
  Task<proto::SnapshotList> list(const Tenant& caller, const proto::ListSnapshotsRequest& request) const;
  proto::Snapshot inspect(const Tenant& caller, const std::string& name) const;
  // The same for a client. A builder that finds a cached step gets it as a draft too, so nothing can take it away.
  Task<proto::Snapshot> look_up(Call& call, const Tenant& caller, std::string name);
  Task<> verify(const Tenant& caller, std::string name);

  // The name as publish() would store it. Throws if the caller cannot have it.
  static std::string own_name(const Tenant& caller, const std::string& name);
  // Durably points the name at the snapshot, and lets the pools follow.
  Task<proto::Snapshot> publish(const Tenant& caller, pool::SnapshotPtr snapshot, std::string name,
                                std::string origin = "");
  // Holds it for the call's connection instead.
  proto::Snapshot hold_as_draft(const Call& call, const Tenant& caller, const pool::SnapshotPtr& snapshot);
  // Points the name at its previous snapshot.
  Task<proto::Snapshot> rollback(const Tenant& caller, std::string name);
  Task<> remove(const Tenant& caller, std::string name);
  Task<proto::Collected> collect_garbage();

 private:
  std::string stored_name(const Tenant& caller, const std::string& name_or_id) const;
  proto::Snapshot as_seen_by(const Tenant& caller, proto::Snapshot snapshot) const;
  proto::Snapshot with_details(proto::Snapshot snapshot) const;
  // Of the tenant whose name has changed. What a name no longer needs may now count towards that cache.
  Task<> trim_build_cache(const Tenant& caller, std::string changed_name);

  const Uses uses_;
  Semaphore verifiers_{1};  // Each takes a worker for long.
};

}  // namespace forkd::daemon
