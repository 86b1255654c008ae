#pragma once

#include "base/async/notifier.h"
#include "forkd/host/metrics.h"
#include "forkd/host/tenants.h"
#include "forkd/rpc/call.h"
#include "pool/admission.h"
#include "pool/core_guard.h"
#include "pool/warm_pools.h"

namespace forkd::daemon {

class Gate;

// Room that a tenant holds, until this object goes.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Gate& gate, const Tenant& tenant, const pool::Holding& holding)
      : gate_(&gate), tenant_(&tenant), holding_(holding) {}
  Reservation(Reservation&& other) noexcept { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) noexcept;
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  // Moves a part into a reservation of its own.
  Reservation split(const pool::Holding& part);

 private:
  Gate* gate_ = nullptr;
  const Tenant* tenant_ = nullptr;
  pool::Holding holding_;
};

// Admission control: calls wait here for room. Any thread may use it.
class Gate {
 public:
  // It has `pools` give way to requests.
  Gate(const Executor& home, const pool::HostLimits& limits, Metrics& metrics, pool::WarmPools& pools,
       pool::CoreGuard& cores);

  pool::Occupancy occupancy() const;
  pool::Capacity capacity() const { return occupancy().capacity; }
  void observe(const pool::HostReading& reading);
  void observe_disk(const Tenant& tenant, uint64_t bytes) { state_.lock()->admission.observe_disk(tenant.name, bytes); }

  // Throws a Refusal, or that the call was cancelled.
  Task<Reservation> enter(Call& call, const Tenant& tenant, pool::Holding wanted, uint64_t cache_bytes,
                          Clock::duration wait);
  // For a sandbox that exists already, whatever the limits say.
  Reservation take(const Tenant& tenant, const pool::Holding& holding);
  // The same, but it throws if the tenant's guests may not run on the host's cores now.
  Reservation take_to_run(const Tenant& tenant, const pool::Holding& holding);
  // Counts it, and throws it.
  [[noreturn]] void refuse(const Refusal& refusal);

 private:
  friend class Reservation;
  struct Waiter {
    std::optional<pool::Admission::Decision> decision;
    Wakeup changed;
  };
  struct State {
    explicit State(const pool::HostLimits& limits) : admission(limits) {}
    void decide();

    pool::Admission admission;
    Clock::time_point freed_by;  // When the memory of the automatic pools that were last emptied will be free.
    std::map<uint64_t, Waiter> waiters;
  };

  // Returns how long the request should wait at least.
  Clock::duration make_way(const Tenant& tenant, const pool::Admission::Request& request);
  void release(const Tenant& tenant, const pool::Holding& holding);
  bool is_decided(uint64_t id) const { return state_.lock()->waiters.at(id).decision.has_value(); }
  Task<> decide_as_time_passes();

  // Held while a request makes way and is submitted. It comes before the pools' lock, which comes before the state's.
  std::mutex entrance_;
  mutable Locked<State> state_;
  Metrics& metrics_;
  pool::WarmPools& pools_;
  pool::CoreGuard& cores_;
  Wakeup queued_;
};

}  // namespace forkd::daemon
