#pragma once

#include <chrono>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "pool/capacity.h"
#include "proto/errors.h"

namespace forkd::pool {

// Of one tenant. What is not set has no limit.
struct Quota {
  std::optional<uint32_t> sandboxes;     // Running or paused.
  std::optional<uint64_t> memory_bytes;  // The sum of the running guests' sizes.
  std::optional<uint64_t> disk_bytes;
  std::optional<double> creations_per_second;  // A second's worth may come at once.
};

// What sandboxes hold. A paused one counts only among `sandboxes`.
struct Holding {
  uint32_t sandboxes = 0;
  uint32_t running = 0;
  uint32_t vcpus = 0;
  uint64_t memory_bytes = 0;

  Holding& operator+=(const Holding& other);
  Holding& operator-=(const Holding& other);
  bool operator==(const Holding&) const = default;
};

// The host's state at one moment.
struct Occupancy {
  Shortage shortage() const { return capacity.shortage(held.memory_bytes); }

  Capacity capacity;
  Holding held;
  size_t queued = 0;
};

Refusal host_disk_refusal(uint64_t reserve_bytes);
Refusal tenant_disk_refusal(uint64_t quota_bytes, uint64_t used_bytes);

// Decides who gets room, and when. It has no clock and no thread: call decide() after each change, and as time passes.
//
// Among the tenants that wait, the one that holds the least memory goes first, with its oldest request that fits.
// A full queue drops the newest request of the tenant that has the most there.
class Admission {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  struct Request {
    uint64_t id = 0;  // Rising.
    Holding wanted;
    uint64_t cache_bytes = 0;  // That its snapshot has yet to take.
    TimePoint deadline;
  };
  struct Decision {
    uint64_t id = 0;
    std::optional<Refusal> refusal;  // Otherwise the tenant holds what it wanted.
  };

  explicit Admission(const HostLimits& limits) : capacity_{.limits = limits} {}
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;

  const Capacity& capacity() const { return capacity_; }
  const Holding& held() const { return held_; }
  Shortage shortage() const { return capacity_.shortage(held_.memory_bytes); }
  size_t queued() const { return queued_; }

  void observe(const HostReading& reading);
  void observe_disk(const std::string& tenant, uint64_t bytes) { accounts_[tenant].disk_bytes = bytes; }

  // Whether the request would be refused now for want of memory, and not for a reason that more of it would leave.
  bool lacks_memory(const std::string& tenant, const Quota& quota, const Request& request, TimePoint now);
  void submit(const std::string& tenant, const Quota& quota, const Request& request);
  void withdraw(const std::string& tenant, uint64_t id);
  std::vector<Decision> decide(TimePoint now);

  // For sandboxes that exist already, whatever the limits say.
  void take(const std::string& tenant, const Holding& holding);
  void release(const std::string& tenant, const Holding& holding);

 private:
  enum class Resource : uint8_t;
  struct Account {
    Quota quota;
    Holding held;
    uint64_t disk_bytes = 0;
    TimePoint rate_paid_at;  // When its creations so far will have been earned.
    std::list<Request> waiting;
  };

  uint64_t more_cache_bytes(const Account& account, const Request& request) const;
  std::optional<Resource> lack(const Account& account, const Request& request, TimePoint now) const;
  std::optional<Resource> lack_on_empty_host(const Account& account, const Request& request) const;
  static std::optional<Resource> lack_of_count(const Capacity& capacity, const Quota& quota, const Holding& tenants,
                                               const Holding& hosts);
  Refusal refusal(Resource resource, const Account& account, bool for_good, TimePoint now) const;
  void grant_what_fits(TimePoint now, std::vector<Decision>& decisions);
  void drop_empty_lines();

  Capacity capacity_;
  std::map<std::string, Account> accounts_;
  std::vector<Account*> in_line_;                // Those that have a request waiting.
  std::map<const Account*, uint64_t> promised_;  // For caches, since the last reading.
  Holding held_;
  size_t queued_ = 0;
};

}  // namespace forkd::pool
