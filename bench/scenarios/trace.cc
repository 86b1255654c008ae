#include <algorithm>
#include <map>

#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/rig.h"

namespace forkd::bench {
namespace {

void trace_tier(Rig& rig, proto::Sandbox::Tier tier, const std::string& name, const LatencyOptions& options,
                Report& report) {
  rig.serve_from(tier);
  std::map<std::string, Samples> steps;
  Pace pace(options.interval);
  for (size_t count = 0; count < options.requests; ++count) {
    pace.wait();
    const Stopwatch watch;
    const std::string id = rig.create().id();
    steps["client_round_trip"].push_back(watch.microseconds());
    const proto::Sandbox traced = rig.tenant().inspect_steps(id);
    for (const auto& step : traced.steps()) {
      steps[step.name()].push_back(static_cast<double>(step.at_ns()) / std::milli::den);
    }
    rig.tenant().remove(id);
  }
  std::vector<std::pair<std::string, Samples>> in_order(steps.begin(), steps.end());
  std::ranges::sort(in_order, {}, [](const auto& step) { return percentile(step.second, 50); });
  for (const auto& [step, samples] : in_order) report.add_cost(cat(name, "_", step), samples);
}

}  // namespace

void trace_starts(const GuestFiles& guest, const LatencyOptions& options, Report& report) {
  Rig rig(guest);
  trace_tier(rig, proto::Sandbox::FORK, "fork", options, report);
  trace_tier(rig, proto::Sandbox::CLAIM, "claim", options, report);
}

}  // namespace forkd::bench
