#pragma once

#include "base/async/semaphore.h"
#include "forkd/host/host.h"

namespace forkd::daemon {

bool can_see_name(const Tenant& caller, std::string_view name);

// Snapshots as a tenant sees them. An administrator's names are everyone's. Any other tenant's are stored as
// TENANT@NAME, and hide the public name that is spelled the same.
class SnapshotService {
 public:
  explicit SnapshotService(Host& host) : host_(host) {}

  Task<pool::SnapshotPtr> resolve(const Tenant& caller, std::string name);
  // The name as the store has it. For an ID, that is the first name that the caller can see, or empty if there is none.
  std::string full_name(const Tenant& caller, const std::string& name_or_id) const;
  // Leaves out the build cache, unless `all` is set.
  proto::SnapshotList list(const Tenant& caller, bool all) const;
  proto::Snapshot inspect(const Tenant& caller, const std::string& name) const;
  // The same for a client. A builder that finds a cached step gets it as a draft too, so nothing can take it away.
  Task<proto::Snapshot> look_up(Call& call, const Tenant& caller, std::string name);
  Task<> verify(const Tenant& caller, std::string name);

  // The name as publish() would store it. Throws if the caller cannot have it.
  static std::string own_name(const Tenant& caller, const std::string& name);
  // Durably points the name at the snapshot, and lets the pools follow.
  Task<proto::Snapshot> publish(const Tenant& caller, pool::SnapshotPtr snapshot, std::string name,
                                std::string origin = "");
  // Points the name at its previous snapshot.
  Task<proto::Snapshot> rollback(const Tenant& caller, std::string name);
  Task<> remove(const Tenant& caller, std::string name);

 private:
  std::string stored_name(const Tenant& caller, const std::string& name_or_id) const;
  proto::Snapshot as_seen_by(const Tenant& caller, proto::Snapshot snapshot) const;
  proto::Snapshot with_details(proto::Snapshot snapshot) const;
  // Of the tenant whose name has changed. What a name no longer needs may now count towards that cache.
  Task<> trim_build_cache(const Tenant& caller, std::string changed_name);

  Host& host_;
  Semaphore verifiers_{1};  // Each takes a worker for long.
};

}  // namespace forkd::daemon
