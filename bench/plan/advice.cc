#include "bench/plan/advice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/async/loop_count.h"
#include "base/units.h"
#include "bench/plan/guard.h"
#include "bench/plan/ramp.h"
#include "pool/capacity.h"
#include "pool/pool_sizer.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::bench::plan {
namespace {

// The most that forkd's settings take.
constexpr double largest_setting = 1'000'000;
constexpr uint32_t largest_pool = 10'000;

template <typename Measure>
double weighted_mean(const Mix& mix, Measure measure) {
  double sum = 0;
  for (const Guest& guest : mix) sum += guest.share.fraction * static_cast<double>(measure(guest));
  return sum;
}

double whole_setting(double value) {
  return std::clamp(std::ceil(value), 1.0, largest_setting);
}

uint32_t steady_pool_target(double rate, Seconds refill) {
  // The sizer follows a rise within a second.
  constexpr Seconds settled{5};
  pool::PoolSizer sizer;
  sizer.note_refill(refill);
  pool::PoolSizer::TimePoint now;
  while (now.time_since_epoch() < settled) {
    now += std::chrono::ceil<std::chrono::nanoseconds>(Seconds(1 / rate));
    sizer.note_arrival(now);
  }
  return sizer.target(now, 1, largest_pool);
}

// A sandbox's own, and its part of the pools, whose VMs are taken to cost as much.
double bytes_with_pools(const MemoryUse& memory) {
  const double parked_for_each = static_cast<double>(memory.parked) / std::max(memory.sandboxes, 1U);
  return std::max<double>(memory.host_bytes.value_or(memory.private_bytes), page_bytes) * (1 + parked_for_each);
}

Bound memory_bound(const MemoryUse& memory, const HostSize& host) {
  const double room = static_cast<double>(host.memory_bytes - memory_floor_bytes(host.memory_bytes)) -
                      static_cast<double>(memory.shared_bytes);
  return {"memory", safety_margin * std::max(room, 0.0) / bytes_with_pools(memory)};
}

}  // namespace

Seconds mean_time_until_done(const Mix& mix) {
  return Seconds(weighted_mean(mix, [](const Guest& guest) { return guest.until_done.count(); }));
}

Seconds mean_residence(const Mix& mix, Seconds lifetime) {
  return Seconds(weighted_mean(mix, [&](const Guest& guest) { return std::max(lifetime, guest.until_done).count(); }));
}

Pools size_pools(const Mix& mix, double rate) {
  constexpr double least_rate = 0.01;
  Pools pools;
  for (const Guest& guest : mix) {
    const uint32_t min = steady_pool_target(std::max(rate * guest.share.fraction, least_rate), guest.until_ready);
    pools[guest.share.snapshot] = {min, std::min(2 * min, largest_pool)};
  }
  return pools;
}

Settings advise(const Request& request, const Mix& mix, const MemoryUse& memory, const HostSize& host,
                uint32_t sandboxes, std::optional<double> rate) {
  // The guests that happen to be alive can be larger than the mix's mean.
  constexpr double mix_allowance = 1.25;
  constexpr double reserve_steps = 10'000;
  const pool::Capacity capacity{.reading = {.cpus = host.cpus, .memory_bytes = host.memory_bytes}};
  const auto usable = static_cast<double>(capacity.usable_bytes());
  Settings settings{.sandboxes = static_cast<uint32_t>(whole_setting(sandboxes))};
  const double allowed = mix_allowance * settings.sandboxes;
  const double guest_bytes = allowed * weighted_mean(mix, [](const Guest& guest) { return guest.memory_bytes; });
  const double vcpus = allowed * weighted_mean(mix, [](const Guest& guest) { return guest.vcpus; });
  settings.memory_overcommit = whole_setting(guest_bytes / usable);
  settings.vcpu_overcommit = whole_setting(vcpus / host.cpus);

  // The reserve comes on top of what guests have taken. It gets at most half of what a full host has left.
  const double left = usable - static_cast<double>(memory.shared_bytes) - settings.sandboxes * bytes_with_pools(memory);
  const double affordable = std::floor(reserve_steps * left / 2 / guest_bytes) / reserve_steps;
  settings.growth_reserve = std::clamp(affordable, 0.0, capacity.limits.growth_reserve);
  if (!rate) return settings;

  // Room comes free as fast as sandboxes arrive, so a request behind more than these would be late.
  settings.queue = static_cast<uint32_t>(whole_setting(*rate * request.objective.limit_ms / std::milli::den));
  if (request.pools) settings.pools = size_pools(mix, *rate);
  return settings;
}

uint32_t admission_limit(double predicted, uint32_t seen, uint32_t ceiling) {
  constexpr double deviations = 4;
  const double swing = std::ceil(predicted + deviations * std::sqrt(predicted));
  return static_cast<uint32_t>(std::min<double>(std::max<double>(swing, seen), ceiling));
}

std::string to_toml(const Settings& settings) {
  std::string text = fmt::format("[limits]\nsandboxes = {}\n", settings.sandboxes);
  if (settings.queue) text += fmt::format("queue = {}\n", *settings.queue);
  text += fmt::format("growth_reserve = {:.4f}\nmemory_overcommit = {:.0f}\nvcpu_overcommit = {:.0f}\n",
                      settings.growth_reserve, settings.memory_overcommit, settings.vcpu_overcommit);
  // No character of a snapshot's name needs escaping.
  for (const auto& [name, size] : settings.pools) {
    if (snapshot::is_snapshot_id(name)) {
      // The configuration takes only names.
      text += fmt::format("\n# forkctl pool set {} --min {} --max {}\n", name, size.min, size.max);
      continue;
    }
    text += fmt::format("\n[fleet.pools.\"{}\"]\nmin = {}\nmax = {}\n", name, size.min, size.max);
  }
  return text;
}

Estimate extrapolate(const Request& request, const Mix& mix, const Step& held, const Limit& limit, uint32_t cpus,
                     const HostSize& target) {
  // How full the CPUs, or one thread, may get if the ramp ended before it could show that.
  constexpr double assumed_full = 0.7, least_use = 0.001;
  const double residence = mean_residence(mix, request.lifetime).count();
  const double measured = safety_margin * held.rate * residence;
  const auto room_to_grow = [=](double use) { return std::max(1.0, assumed_full / std::max(use, least_use)); };
  const bool cpu_was_limit = limit.resource == "cpu" || limit.resource == "latency";
  const double cpu_growth = cpu_was_limit ? 1 : room_to_grow(held.cpu.busy + held.cpu.stolen);
  const double thread_growth = limit.resource == "daemon_thread" ? 1 : room_to_grow(held.cpu.daemon_thread);

  Estimate estimate{.host = target};
  estimate.bounds = {memory_bound(held.memory, target), {"cpu", measured * cpu_growth * target.cpus / cpus}};
  const double loop_growth = static_cast<double>(default_loop_count(target.cpus)) / held.cpu.daemon_loops;
  if (held.cpu.daemon_thread > 0) estimate.bounds.push_back({"daemon_thread", measured * thread_growth * loop_growth});
  // Neither more CPUs nor more memory would have helped with these.
  if (limit.resource == "disk_io" || limit.resource == "disk" || limit.resource == "failures") {
    estimate.bounds.push_back({limit.resource, measured});
  }
  std::ranges::sort(estimate.bounds, {}, &Bound::sandboxes);
  const double sandboxes = std::min(estimate.bounds.front().sandboxes, largest_setting);
  estimate.rate = sandboxes / residence;
  const uint32_t admitted = admission_limit(sandboxes, static_cast<uint32_t>(sandboxes / safety_margin), UINT32_MAX);
  estimate.settings = advise(request, mix, held.memory, target, admitted, estimate.rate);
  return estimate;
}

Estimate extrapolate_memory(const Request& request, const Mix& mix, const MemoryUse& memory, const HostSize& target) {
  const Bound bound = memory_bound(memory, target);
  const auto admitted = static_cast<uint32_t>(std::min(bound.sandboxes, largest_setting));
  return {.host = target, .bounds = {bound}, .settings = advise(request, mix, memory, target, admitted, std::nullopt)};
}

}  // namespace forkd::bench::plan
