#pragma once

#include <deque>
#include <list>

#include "base/async/notifier.h"
#include "pool/launcher.h"
#include "pool/pool_sizer.h"

namespace forkd::pool {

// The VMs that one pool keeps parked for one sharing group. All are forks of one snapshot, on one cache.
// Whoever awaits one of its tasks keeps it alive meanwhile.
class ParkedStock {
 public:
  // `changed` is notified when a parked VM dies. It must outlive the VMs.
  ParkedStock(std::string its_group, Notifier& changed) : group(std::move(its_group)), changed_(changed) {}
  ParkedStock(const ParkedStock&) = delete;
  ParkedStock& operator=(const ParkedStock&) = delete;

  size_t size() const { return parked_.size(); }
  // How many VMs are on their way into the stock.
  size_t launching() const { return launching_; }
  uint64_t private_bytes() const { return private_bytes_; }
  // Null if the stock is empty.
  const snapshot::MemoryImage* image() const;

  // Counts one more VM as launching at once, and returns the task that forks and parks it. A VM that nobody has asked
  // for counts towards no quota, so it fails if its guest takes long or writes much.
  Task<> park_one(Launcher& launcher, Foreground& foreground, SnapshotPtr snapshot, bool unasked);
  // Wakes the newest VM that answers, if there is one. `meanwhile` runs for each that is tried.
  Task<std::optional<Launched>> claim(Foreground& foreground, Launcher::Meanwhile meanwhile);

  void drop_oldest();
  // Ends all VMs, also those that are launching.
  void clear();

  std::string group;
  Clock::time_point last_request;
  PoolSizer sizer;

 private:
  struct Parked {
    Launched launched;
    uint64_t private_bytes = 0;
  };

  Task<> launch(Launcher& launcher, Foreground& foreground, SnapshotPtr snapshot, bool unasked, uint64_t generation);
  Launched take(const std::deque<Parked>::iterator& parked);

  Notifier& changed_;
  std::deque<Parked> parked_;
  uint64_t private_bytes_ = 0;
  size_t launching_ = 0;
  std::list<std::weak_ptr<Vm>> starting_;
  uint64_t generation_ = 0;  // Tells a task that the stock was cleared while it waited.
};

}  // namespace forkd::pool
