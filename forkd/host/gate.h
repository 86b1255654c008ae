#pragma once

#include "base/async/notifier.h"
#include "forkd/host/metrics.h"
#include "forkd/host/tenants.h"
#include "forkd/rpc/call.h"
#include "pool/admission.h"
#include "pool/core_guard.h"

namespace forkd::pool {
class WarmPools;
}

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

// Admission control on the event loop: calls wait here for room.
class Gate {
 public:
  // Has `pools` give way to requests. It is not used before the first enter().
  Gate(const Executor& executor, const pool::HostLimits& limits, Metrics& metrics, pool::WarmPools& pools,
       pool::CoreGuard& cores);

  const pool::Admission& admission() const { return admission_; }
  void observe(const pool::HostReading& reading);
  void observe_disk(const Tenant& tenant, uint64_t bytes) { admission_.observe_disk(tenant.name, bytes); }

  // Throws a Refusal, or that the call was cancelled.
  Task<Reservation> enter(Call& call, const Tenant& tenant, pool::Holding wanted, uint64_t cache_bytes,
                          Clock::duration wait);
  // For a sandbox that exists already, whatever the limits say.
  Reservation take(const Tenant& tenant, const pool::Holding& holding);
  // Counts it, and throws it.
  [[noreturn]] void refuse(const Refusal& refusal);

 private:
  friend class Reservation;
  struct Waiter {
    std::optional<pool::Admission::Decision> decision;
    Notifier changed;
  };

  void decide();
  Task<> decide_as_time_passes();

  pool::Admission admission_;
  Metrics& metrics_;
  pool::WarmPools& pools_;
  pool::CoreGuard& cores_;
  Clock::time_point freed_by_;  // When the memory of the automatic pools that were last emptied will be free.
  uint64_t last_id_ = 0;
  std::map<uint64_t, Waiter> waiters_;
  Notifier queued_;
};

}  // namespace forkd::daemon
