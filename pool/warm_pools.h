#pragma once

#include <deque>
#include <map>

#include "pool/launcher.h"
#include "pool/pool_sizer.h"
#include "snapshot/store/store.h"

namespace forkd::pool {

// Forks that are made ahead, renewed and parked with their vCPUs stopped. A pool follows a snapshot's name.
class WarmPools {
 public:
  static constexpr uint32_t max_size = 10000;

  // Whether the host can spare one more parked VM of this snapshot.
  using HasRoom = std::function<bool(const snapshot::Snapshot&)>;

  // Starts filling the pools that `settings_path` lists.
  WarmPools(Executor executor, Launcher& launcher, Foreground& foreground, snapshot::Store& store, Workers& workers,
            std::string settings_path, HasRoom has_room);

  struct Claim {
    bool has_pool = false;
    std::optional<Launched> launched;
  };
  // Wakes a parked VM of exactly this snapshot, if there is one that answers. `meanwhile` runs for each that is tried.
  Task<Claim> claim(SnapshotPtr snapshot, Launcher::Meanwhile meanwhile = nullptr);

  // The settings are durable when these return.
  Task<proto::Pool> set(proto::SetPoolRequest request);
  Task<> remove(std::string name);

  proto::PoolList list() const;
  size_t parked_count() const;
  uint64_t parked_bytes() const;
  // Call when a name may have come to mean another snapshot.
  void names_changed();
  // Ends parked VMs, from the fullest pools first, until they add up to `bytes`. Returns what they held.
  uint64_t shed(uint64_t bytes);
  // Empties all pools for good. Their settings stay.
  void stop();

 private:
  struct Parked {
    Launched launched;
    uint64_t bytes = 0;
  };
  struct Pool {
    uint32_t target() const { return sizer.target(Clock::now(), setting.min(), setting.max()); }
    void end();

    proto::PoolSetting setting;
    SnapshotPtr snapshot;
    std::deque<Parked> parked;
    size_t launching = 0;
    PoolSizer sizer;
    Backoff backoff;
    Clock::time_point retry_at;
    std::string last_error;
    bool name_is_stale = true;
    bool removed = false;
    Notifier changed;
  };

  static proto::Pool describe(const Pool& pool);
  static void note_failure(Pool& pool, const std::exception& error);
  Pool& apply(const proto::PoolSetting& setting);
  Task<> save(std::string changed_name, std::optional<proto::PoolSetting> setting);
  Task<> keep_sized(std::shared_ptr<Pool> pool);
  void resize(const std::shared_ptr<Pool>& pool);
  Task<> follow_name(Pool& pool);
  Task<> park_one(std::shared_ptr<Pool> pool);

  Executor executor_;
  Launcher& launcher_;
  Foreground& foreground_;
  snapshot::Store& store_;
  Workers& workers_;
  std::string settings_path_;
  HasRoom has_room_;
  Turnstile settings_writer_{1};
  std::map<std::string, std::shared_ptr<Pool>> pools_;
};

}  // namespace forkd::pool
