#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>

// Who gets a warm pool, and how much of the host it may take. Nothing here has a clock.
namespace forkd::pool {

// docs/operating.md describes each.
struct PoolOptions {
  std::chrono::milliseconds automatic_idle = std::chrono::minutes(1);
  std::chrono::milliseconds group_idle = std::chrono::minutes(15);
};

// Which sharing groups have lately asked for sandboxes of which snapshots.
class Demand {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  explicit Demand(const PoolOptions& options) : options_(options) {}

  // Returns whether the request calls for an automatic pool: the group asked for the same snapshot a short while ago.
  // A name that moves between any two requests is a series of one-off snapshots, which a pool would not help.
  bool note_request(const std::string& name, const std::string& snapshot_id, const std::string& group, TimePoint now);
  // The groups that a pool which is set now should serve, each with the time of its last request.
  std::map<std::string, TimePoint> groups_of(const std::string& name, const std::string& snapshot_id,
                                             TimePoint now) const;
  void forget_old_requests(TimePoint now);

 private:
  struct Request {
    std::string snapshot_id;
    TimePoint at;
  };

  PoolOptions options_;
  std::map<std::pair<std::string, std::string>, Request> latest_;  // By name and group.
};

// What the host has left beside its sandboxes and its parked VMs. Both figures are negative if it is short.
struct ParkingRoom {
  int64_t spare_bytes = 0;
  int64_t spare_vms = 0;  // How many more the daemon has descriptors for.
  // What the automatic pools hold already.
  int64_t automatic_bytes = 0;
  int64_t automatic_vms = 0;
};

// Whether one more VM may be parked, whose cache has yet to take `cache_bytes`.
bool may_park(const ParkingRoom& room, uint64_t cache_bytes, bool automatic);
// Automatic pools shrink with what is spare, so they are gone before anything else has to give way.
bool automatic_pools_must_shrink(const ParkingRoom& room);

}  // namespace forkd::pool
