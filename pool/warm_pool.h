#pragma once

#include <map>

#include "base/async/backoff.h"
#include "base/async/notifier.h"
#include "base/async/workers.h"
#include "pool/parked_stock.h"
#include "snapshot/store/store.h"

namespace forkd::pool {

// The warm pool of one name: a stock of parked VMs for each sharing group that it serves, and the task that refills
// them. A pool that was set follows its name. An automatic one stays with the snapshot that it was made for.
//
// All calls need `Services::mutex`, which its tasks take for themselves.
class WarmPool : public std::enable_shared_from_this<WarmPool> {
 public:
  // Each group's stock holds a cache of its own, so this bounds what one pool's minimum can cost.
  static constexpr size_t max_groups = 64;

  struct Services {
    const Loops& loops;
    std::mutex& mutex;
    Launcher& launcher;
    snapshot::Store& store;
    snapshot::PageServer& pages;
    Workers& workers;
    std::function<bool(const WarmPool&, const std::string& group)> has_room;
    std::function<std::string(const WarmPool&)> first_group;  // For a pool that was set, and serves no group yet.
  };
  using Stocks = std::map<std::string, std::shared_ptr<ParkedStock>>;  // By group.

  // Starts the pool's task. If `snapshot` is null, the task looks it up.
  static std::shared_ptr<WarmPool> start(const Services& services, const proto::PoolSetting& setting,
                                         SnapshotPtr snapshot, bool automatic);
  WarmPool(const Services& services, bool automatic)
      : services_(services), automatic_(automatic), changed_(services.loops.home()) {}

  const proto::PoolSetting& setting() const { return setting_; }
  bool automatic() const { return automatic_; }
  // Null while the name does not resolve.
  const SnapshotPtr& snapshot() const { return snapshot_; }
  const Stocks& stocks() const { return stocks_; }
  // With a group, the figures cover only the VMs that this group could claim.
  proto::Pool describe(const std::optional<std::string>& group) const;

  // Makes it a pool that was set, if it was automatic.
  void set(const proto::PoolSetting& setting);
  // Keeps a stock for the group from now on, unless the pool is off, or has too many groups that are all busy.
  void serve(const std::string& group, Clock::time_point requested);
  // The stock that belongs to no group becomes this group's. Its cache must be handed over too.
  void hand_over(const std::string& group);
  // A pool that was set never drops the group that came last.
  void drop_groups_idle_since(Clock::time_point since);

  // Call after taking VMs from a stock.
  void refill();
  // The same, if they were taken to free memory: otherwise that memory would go to a refill.
  void rest();
  void replace_dead_vms();
  void follow_name_again();
  // Ends its VMs and its task, and lets go of its snapshot.
  void end();

 private:
  uint32_t target_of(const ParkedStock& stock, Clock::time_point now) const;
  Stocks::iterator drop_group(Stocks::iterator stock);
  void note_failure(const std::exception& error);
  Task<> keep_sized(std::shared_ptr<WarmPool> self);
  // Empty if the name has to be looked up first.
  std::optional<Clock::time_point> resize_and_plan_next_look();
  Task<> follow_name(std::string name);
  void resize(const Executor& first_loop);
  Task<> refill_one(std::shared_ptr<WarmPool> self, std::shared_ptr<ParkedStock> stock, ParkedStock::RefillPtr refill);
  Task<> park_into(ParkedStock& stock, ParkedStock::Refill& refill);

  const Services& services_;
  bool automatic_;
  proto::PoolSetting setting_;
  SnapshotPtr snapshot_;
  Wakeup changed_;
  Stocks stocks_;
  size_t launching_ = 0;
  Backoff backoff_;
  Clock::time_point retry_at_;
  std::string last_error_;
  bool lacks_room_ = false;
  bool name_is_stale_ = false;
  bool at_rest_ = false;  // Its task sets no time for its next look.
  bool ended_ = false;
};

}  // namespace forkd::pool
