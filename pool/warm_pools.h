#pragma once

#include <map>

#include "base/async/semaphore.h"
#include "base/async/workers.h"
#include "pool/admission.h"
#include "pool/pool_policy.h"
#include "pool/warm_pool.h"

namespace forkd::pool {

// All warm pools: those that an administrator has set, and automatic ones for other names that are in demand. Any
// thread may use them. They call the functions of their settings under their lock.
class WarmPools {
 public:
  static constexpr uint32_t max_size = 10000;

  struct Settings {
    std::string path;  // Of the file that lists the pools that were set.
    PoolOptions options;
    uint32_t max_vms = 0;  // Running and parked together.
    std::function<std::string(const std::string& tenant)> group_of;
    std::function<bool(const std::string& group)> may_run;  // A VM runs for a moment before it is parked.
    std::function<Occupancy()> occupancy;
  };

  // Starts filling the pools that the file lists.
  WarmPools(const Loops& loops, Launcher& launcher, snapshot::Store& store, snapshot::PageServer& pages,
            Workers& workers, Settings settings);

  // Call once for each request to create sandboxes, ahead of its claims. `name` is as the store has it, or empty if
  // the snapshot has none.
  void note_request(const std::string& name, const SnapshotPtr& snapshot, const std::string& group);

  struct Claim {
    bool has_pool = false;
    std::optional<Launch> launch;
  };
  // Wakes a parked VM of exactly this snapshot and group, if there is one. A retry, after such a VM has failed to
  // answer, does not count as demand.
  Claim claim(const SnapshotPtr& snapshot, const std::string& group, bool is_retry);

  // The settings are durable when these return.
  Task<proto::Pool> set(proto::SetPoolRequest request);
  Task<> remove(std::string name);

  // With a group, leaves out what would tell of other groups' demand.
  proto::PoolList list(const std::optional<std::string>& group = std::nullopt) const;
  struct Totals {
    size_t vms = 0;
    size_t launching = 0;
    uint64_t private_bytes = 0;
  };
  Totals totals(bool automatic_only = false) const;
  void for_each_stock(const std::function<void(const WarmPool&, const ParkedStock&)>& visit) const;

  // Call when a name may have come to mean another snapshot.
  void names_changed();
  // Call about once a second. Ends the stocks whose demand has ended, and replaces the VMs that have died.
  void tidy_up();
  // Call when the host has less room than before. Returns whether parked VMs had to go.
  bool fit_to_host();
  // Ends all automatic pools' VMs. Returns whether any was parked.
  bool empty_automatic_pools();
  // Ends parked VMs until they add up to `bytes`: automatic pools' first, and from the largest stocks first. Returns
  // what they held.
  uint64_t shed(uint64_t bytes);
  // Empties all pools for good. Their settings stay.
  void stop();

 private:
  // All of these but save() need the lock.
  Totals add_up(bool automatic_only) const;
  bool empty_automatic_stocks();
  ParkingRoom room(uint64_t more_guest_bytes = 0) const;
  std::string first_group(const std::string& name, const snapshot::Snapshot& snapshot) const;
  void serve_automatically(const std::string& name, const SnapshotPtr& snapshot, const std::string& group);
  void hand_over(const snapshot::Snapshot& snapshot, const std::string& group);
  void end_automatic_pools(const std::function<bool(const WarmPool&)>& is_unwanted);
  std::optional<uint64_t> drop_one_vm(bool automatic_only);
  Task<> save(std::string changed_name, std::optional<proto::PoolSetting> setting);

  mutable std::mutex mutex_;
  WarmPool::Services services_;
  Settings settings_;
  Demand demand_;
  Semaphore settings_writer_{1};
  std::map<std::string, std::shared_ptr<WarmPool>> pools_;
  bool stopped_ = false;
};

}  // namespace forkd::pool
