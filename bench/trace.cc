#include <algorithm>
#include <map>

#include "bench/benchmarks.h"
#include "bench/load.h"

namespace forkd::bench {
namespace {

void trace_tier(client::Client& client, const std::string& tier, size_t requests, Report& report) {
  std::map<std::string, Samples> steps;
  Pace pace(std::chrono::milliseconds(10));
  for (size_t count = 0; count < requests; ++count) {
    pace.wait();
    const Stopwatch watch;
    const std::string id = client.create("probe").id();
    steps["client_round_trip"].push_back(watch.microseconds());
    const proto::Sandbox traced = client.inspect_steps(id);
    for (const auto& step : traced.steps()) {
      steps[step.name()].push_back(static_cast<double>(step.at_ns()) / std::milli::den);
    }
    client.remove(id);
  }
  std::vector<std::pair<std::string, Samples>> in_order(steps.begin(), steps.end());
  std::ranges::sort(in_order, {}, [](const auto& step) { return percentile(step.second, 50); });
  for (const auto& [name, samples] : in_order) report.add(cat(tier, "_", name, "_us"), samples);
}

}  // namespace

void trace_starts(size_t requests, Report& report) {
  constexpr uint32_t parked = 8;
  OwnDaemon daemon;
  client::Client client = start_with_probe(daemon);
  trace_tier(client, "fork", requests, report);

  client.set_pool("probe", parked);
  await_refills(client, 1, parked);
  trace_tier(client, "claim", requests, report);
}

}  // namespace forkd::bench
