#pragma once

#include <deque>
#include <map>

#include "pool/launcher.h"
#include "snapshot/store/store.h"

namespace forkd::pool {

// Forks that are made ahead, renewed and parked with their vCPUs stopped. A pool follows a snapshot's name.
class WarmPools {
 public:
  static constexpr uint32_t max_size = 10000;

  // Starts filling the pools that `settings_path` lists.
  WarmPools(const Executor& executor, Launcher& launcher, Foreground& foreground, snapshot::Store& store,
            Workers& workers, std::string settings_path);

  // Wakes a parked VM of exactly this snapshot, if there is one that answers.
  Task<std::optional<Launched>> claim(SnapshotPtr snapshot);

  // The settings are durable when these return.
  Task<proto::Pool> set(proto::SetPoolRequest request);
  Task<> remove(std::string name);

  proto::PoolList list() const;
  size_t parked_count() const;
  // Call when a name may have come to mean another snapshot.
  void names_changed();

 private:
  struct Pool {
    proto::PoolSetting setting;
    SnapshotPtr snapshot;
    std::deque<Launched> parked;
    std::string last_error;
    bool name_is_stale = true;
    bool removed = false;
    Notifier changed;
  };

  static proto::Pool describe(const Pool& pool);
  Pool& apply(const proto::PoolSetting& setting);
  Task<> save(std::string changed_name, std::optional<proto::PoolSetting> setting);
  Task<> keep_filled(std::shared_ptr<Pool> pool);
  Task<> follow_name(Pool& pool);
  Task<> park_one(Pool& pool);

  Executor executor_;
  Launcher& launcher_;
  Foreground& foreground_;
  snapshot::Store& store_;
  Workers& workers_;
  std::string settings_path_;
  Turnstile settings_writer_{1};
  std::map<std::string, std::shared_ptr<Pool>> pools_;
};

}  // namespace forkd::pool
