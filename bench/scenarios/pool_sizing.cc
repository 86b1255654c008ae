#include <random>
#include <thread>

#include "bench/benchmarks.h"
#include "bench/load.h"

namespace forkd::bench {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr uint32_t least_parked = 1, most_parked = 256;
constexpr int seconds_per_phase = 6;
constexpr double step_factor = 10;

// Sends one second of Poisson arrivals, and returns the percentage that were claims.
double claim_percent(client::Client& client, double arrivals_per_second, std::mt19937& random) {
  std::exponential_distribution<double> gap(arrivals_per_second);
  const auto start = std::chrono::steady_clock::now();
  double requests = 0, claims = 0;
  for (Seconds due(0); due < Seconds(1); due += Seconds(gap(random))) {
    std::this_thread::sleep_until(start + due);
    const proto::Sandbox sandbox = client.create("probe");
    ++requests;
    claims += sandbox.tier() == proto::Sandbox::CLAIM ? 1 : 0;
    client.remove(sandbox.id());
  }
  std::this_thread::sleep_until(start + Seconds(1));
  return 100 * claims / requests;
}

}  // namespace

void measure_pool_sizing(double arrivals_per_second, Report& report) {
  OwnDaemon daemon;
  client::Client client = start_with_probe(daemon);
  client.set_pool("probe", least_parked, most_parked);
  await_refills(client, 1, least_parked);

  std::mt19937 random(1);
  for (int second = 0; second < seconds_per_phase; ++second) claim_percent(client, arrivals_per_second, random);
  report.add("arrivals_per_s_before", arrivals_per_second);
  report.add("target_before", client.list_pools().at(0).target());
  report.add("arrivals_per_s_after", step_factor * arrivals_per_second);
  for (int second = 1; second <= seconds_per_phase; ++second) {
    report.add(cat("claim_percent_in_second_", second),
               claim_percent(client, step_factor * arrivals_per_second, random));
  }
  report.add("target_after", client.list_pools().at(0).target());

  constexpr int patience_seconds = 120;
  int quiet_seconds = 0;
  for (; client.status().parked() > least_parked; ++quiet_seconds) {
    if (quiet_seconds == patience_seconds) fail(ErrorCode::timeout, "the pool does not shrink");
    std::this_thread::sleep_for(Seconds(1));
  }
  report.add("seconds_to_minimum", quiet_seconds);
}

}  // namespace forkd::bench
