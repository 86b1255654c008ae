#include "forkd/host/gate.h"

#include "pool/warm_pools.h"

namespace forkd::daemon {

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  std::swap(gate_, other.gate_);
  std::swap(tenant_, other.tenant_);
  std::swap(holding_, other.holding_);
  return *this;
}

Reservation::~Reservation() {
  if (holding_ == pool::Holding()) return;
  gate_->cores_.count_running(tenant_->sharing_group, -int64_t{holding_.running});
  gate_->admission_.release(tenant_->name, holding_);
  gate_->decide();
}

Reservation Reservation::split(const pool::Holding& part) {
  holding_ -= part;
  return {*gate_, *tenant_, part};
}

Gate::Gate(const Executor& executor, const pool::HostLimits& limits, Metrics& metrics, pool::WarmPools& pools,
           pool::CoreGuard& cores)
    : admission_(limits), metrics_(metrics), pools_(pools), cores_(cores) {
  spawn(executor, decide_as_time_passes());
}

void Gate::observe(const pool::HostReading& reading) {
  cores_.look_again();
  admission_.observe(reading);
  decide();
}

Task<Reservation> Gate::enter(Call& call, const Tenant& tenant, pool::Holding wanted, uint64_t cache_bytes,
                              Clock::duration wait) {
  // The headroom counts parked VMs as free, but cannot know what the kernel holds for them. So before a request is
  // refused, the automatic pools go, and it waits until the host has been measured without them.
  constexpr Clock::duration time_to_free = std::chrono::seconds(2);
  if (admission_.lacks_memory(tenant.name, tenant.quota, {.wanted = wanted, .cache_bytes = cache_bytes},
                              Clock::now())) {
    if (pools_.empty_automatic_pools()) freed_by_ = Clock::now() + time_to_free;
    wait = std::max(wait, freed_by_ - Clock::now());
  }

  const uint64_t id = ++last_id_;
  Waiter& waiter = waiters_[id];
  admission_.submit(tenant.name, tenant.quota, {id, wanted, cache_bytes, Clock::now() + wait});
  decide();
  if (!waiter.decision) {
    queued_.notify_all();
    call.on_cancel([&waiter] { waiter.changed.notify_all(); });
    while (!waiter.decision && !call.ended()) co_await waiter.changed.wait();
    call.on_cancel(nullptr);
  }
  const auto decision = std::move(waiter.decision);
  waiters_.erase(id);
  if (!decision) {
    admission_.withdraw(tenant.name, id);
    call.throw_if_ended();
  }
  if (decision->refusal) refuse(*decision->refusal);
  cores_.count_running(tenant.sharing_group, wanted.running);
  Reservation reservation(*this, tenant, wanted);
  if (const auto refusal = cores_.refusal_for(tenant.sharing_group)) refuse(*refusal);
  pools_.fit_to_host();
  co_return reservation;
}

Reservation Gate::take(const Tenant& tenant, const pool::Holding& holding) {
  admission_.take(tenant.name, holding);
  cores_.count_running(tenant.sharing_group, holding.running);
  return {*this, tenant, holding};
}

void Gate::refuse(const Refusal& refusal) {
  metrics_.note_refusal(refusal.resource());
  throw Refusal(refusal);
}

void Gate::decide() {
  for (auto& decision : admission_.decide(Clock::now())) {
    Waiter& waiter = waiters_.at(decision.id);
    waiter.decision = std::move(decision);
    waiter.changed.notify_all();
  }
}

// Deadlines pass, and rates allow more, with nothing else happening.
Task<> Gate::decide_as_time_passes() {
  constexpr auto step = std::chrono::milliseconds(10);
  for (;;) {
    while (admission_.queued() == 0) co_await queued_.wait();
    co_await sleep_for(step);
    decide();
  }
}

}  // namespace forkd::daemon
