#pragma once

#include <deque>
#include <map>
#include <vector>

#include "base/async/workers.h"
#include "forkd/host/tenants.h"
#include "forkd/volumes/lease.h"

namespace forkd::volumes {

// Which volumes there are. Each belongs to one tenant; an administrator names another's as TENANT@NAME.
//
// Leases are not stored. They follow from the records of the sandboxes, so none can outlive its holder.
class Catalog {
 public:
  static constexpr size_t max_per_tenant = 1000;
  using Key = std::pair<std::string, std::string>;  // Tenant and name.

  Catalog(const std::string& state_dir, Workers& workers);

  const std::string& folder() const { return folder_; }
  Task<proto::VolumeList> list(const daemon::Tenant& caller) const;
  Task<proto::Volume> describe(const daemon::Tenant& caller, VolumePtr volume) const;

  std::vector<Key> names() const;
  VolumePtr find(const daemon::Tenant& caller, const std::string& name) const;
  Lease line_up(VolumePtr volume, Claim claim);
  // A volume that has no file yet, and its writer's lease.
  Lease draft(const daemon::Tenant& caller, const std::string& name, uint64_t size_bytes);
  Lease draft_copy(const Volume& original, const std::string& tenant, const std::string& sandbox_id, size_t slot);

  // For a sandbox of an earlier daemon. If the file has gone, the volume says so as its problem.
  Lease reclaim(const std::string& tenant, const std::string& sandbox_id, size_t slot, const proto::VolumeMount& mount);
  void drop_copies_unless(const std::function<bool(const std::string& sandbox_id)>& lives);

  // Against its quota: its volumes at their full size, and its branches' copies at what they store.
  uint64_t charged_bytes(const std::string& tenant) const;
  // What the host must still be able to store for all volumes to fill up, beyond the blocks that their files have.
  // It looks only at the volumes that have a writer, and at each of those at most once a second.
  uint64_t unwritten_bytes();
  // For a draft, whose file has no name yet.
  void note_allocated(Volume& volume) { set_unallocated(volume, 0); }

 private:
  static Key key_for(const daemon::Tenant& caller, const std::string& name);
  VolumePtr add(const Key& key);
  std::vector<VolumePtr> owned_by(const std::string& tenant) const;
  void drop(const Volume& volume);
  void set_unallocated(Volume& volume, uint64_t bytes);
  void measure(Volume& volume);
  void watch(const VolumePtr& volume);

  std::string folder_;
  Workers& workers_;
  std::map<Key, VolumePtr> volumes_;
  uint64_t unallocated_bytes_ = 0;                               // Of all in volumes_.
  std::deque<std::pair<Clock::time_point, VolumePtr>> watched_;  // By the time of the next look.
};

}  // namespace forkd::volumes
