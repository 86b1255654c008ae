#include "bench/plan/ramp.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace forkd::bench::plan {
namespace {

double tolerated_share(const Objective& objective) {
  return 1 - objective.percent / 100;
}

// A step that was stopped while it filled the host shows a lower ceiling than its own rate.
double ceiling_rate(const Step& broken, Seconds residence) {
  return broken.stopped ? std::min(broken.rate, broken.peak_sandboxes / residence.count()) : broken.rate;
}

}  // namespace

size_t count_refusals(const Step& step) {
  size_t count = 0;
  for (const auto& [resource, refused] : step.refusals) count += refused;
  return count;
}

size_t count_misses(const Step& step, const Objective& objective) {
  return std::ranges::count_if(step.latencies_ms, [&](double ms) { return ms > objective.limit_ms; });
}

Verdict judge(const Step& step, const Objective& objective) {
  if (step.stopped) return Verdict::stopped;
  if (step.gave_up || step.latencies_ms.empty()) return Verdict::broke;
  return percentile(step.latencies_ms, objective.percent) <= objective.limit_ms ? Verdict::held : Verdict::broke;
}

Seconds measuring_time(const Request& request, double rate) {
  constexpr double least_in_tail = 3, least_arrivals = 20;
  const double arrivals = std::max(least_arrivals, least_in_tail / tolerated_share(request.objective));
  return std::max(request.duration, Seconds(arrivals / rate));
}

bool is_hopeless(size_t misses, double arrivals, const Objective& objective) {
  // Well beyond what is tolerated, so that a step which breaks narrowly is measured in full.
  constexpr double further_share = 0.2;
  return static_cast<double>(misses) > arrivals * (tolerated_share(objective) + further_share);
}

bool keeps_filling(size_t wanted, size_t held, size_t lost) {
  constexpr size_t tolerated_part = 20;
  return held < wanted && lost <= wanted / tolerated_part;
}

std::optional<Limit> find_shortfall(size_t wanted, size_t held, size_t refused, size_t failed) {
  if (held >= wanted || refused + failed == 0) return std::nullopt;
  return Limit{refused >= failed ? "admission" : "failures",
               fmt::format("only {} of {} sandboxes started", held, wanted)};
}

Bracket find_bracket(std::span<const Step> steps, const Objective& objective) {
  Bracket bracket;
  for (const Step& step : steps) {
    if (step.phase != Phase::ramp || judge(step, objective) != Verdict::held) continue;
    if (bracket.held == nullptr || step.rate > bracket.held->rate) bracket.held = &step;
  }
  for (const Step& step : steps) {
    if (step.phase != Phase::ramp || (bracket.held != nullptr && step.rate <= bracket.held->rate)) continue;
    if (bracket.broken == nullptr || step.rate < bracket.broken->rate) bracket.broken = &step;
  }
  return bracket;
}

std::optional<double> next_rate(std::span<const Step> steps, const Request& request, Seconds residence) {
  constexpr double growth = 2, precision = 1.1;
  if (steps.empty()) return request.rate;
  if (steps.size() >= request.steps) return std::nullopt;
  const auto [held, broken] = find_bracket(steps, request.objective);
  if (broken == nullptr) return held->rate * growth;
  const double ceiling = ceiling_rate(*broken, residence);
  if (held != nullptr) {
    return ceiling > held->rate * precision ? std::optional(std::sqrt(held->rate * ceiling)) : std::nullopt;
  }
  // If it fails with a sandbox or two at a time, and hardly an arrival a second, load is not the cause.
  if (ceiling * std::max(residence.count(), 1.0) < 2) return std::nullopt;
  return ceiling / growth;
}

Limit find_limit(const Step& broken, const Objective& objective) {
  // Queues grow well before a resource is in use all of the time.
  constexpr double full_cpus = 0.7, full_thread = 0.8, much_io_wait = 0.2;
  if (broken.stopped) return *broken.stopped;
  const size_t misses = count_misses(broken, objective), arrivals = broken.latencies_ms.size();
  if (2 * count_refusals(broken) > misses) {
    const auto& [resource, count] =
        *std::ranges::max_element(broken.refusals, {}, [](const auto& entry) { return entry.second; });
    return {"admission", fmt::format("{} of {} arrivals were refused for `{}`", count, arrivals, resource)};
  }
  if (2 * broken.failures > misses) {
    return {"failures",
            fmt::format("{} of {} failed, the first so: {}", broken.failures, arrivals, broken.first_failure)};
  }
  const CpuUse& cpu = broken.cpu;
  const auto share = [](const char* sentence, double part) { return fmt::format(fmt::runtime(sentence), 100 * part); };
  if (cpu.generator >= full_thread)
    return {"generator", share("the planner itself took {:.0f}% of a CPU", cpu.generator)};
  if (cpu.daemon_thread >= full_thread) {
    return {"daemon_thread", share("the daemon's busiest thread took {:.0f}% of a CPU", cpu.daemon_thread)};
  }
  if (cpu.busy + cpu.stolen >= full_cpus) return {"cpu", share("the CPUs were {:.0f}% busy", cpu.busy + cpu.stolen)};
  if (cpu.io_wait >= much_io_wait)
    return {"disk_io", share("the CPUs waited {:.0f}% of the time for I/O", cpu.io_wait)};
  return {"latency",
          share("bursts or stalls made arrivals late, with the CPUs only {:.0f}% busy", cpu.busy + cpu.stolen)};
}

}  // namespace forkd::bench::plan
