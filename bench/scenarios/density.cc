#include <set>

#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/plan/host_reading.h"
#include "bench/probe_client.h"

namespace forkd::bench {
namespace {

constexpr uint64_t own_pages = 16;
constexpr size_t compared_forks = 100;
constexpr std::chrono::milliseconds density_interval{10};

double free_kib() {
  return static_cast<double>(plan::free_memory_bytes()) / kib;
}

Samples time_claims(client::Client& client) {
  Samples samples;
  for (Pace pace(density_interval); samples.size() < compared_forks;) {
    pace.wait();
    const Stopwatch watch;
    const std::string sandbox = client.create("probe").id();
    samples.push_back(watch.microseconds());
    client.remove(sandbox);
  }
  return samples;
}

void measure_claims_during_teardown(OwnDaemon& daemon, const std::vector<std::string>& sandboxes, Report& report) {
  constexpr size_t most_destroyed = 500;
  client::Client client = daemon.connect(), destroyer = daemon.connect();
  client.set_pool("probe", compared_forks);
  await_refills(client, 1, compared_forks);
  report.add("claim_us", time_claims(client));
  await_refills(client, 1, compared_forks);
  for (size_t index = 0; index < std::min(most_destroyed, sandboxes.size()); ++index) {
    proto::Request request;
    request.mutable_remove()->set_id(sandboxes[index]);
    destroyer.connection().start(request);
  }
  report.add("claim_during_teardown_us", time_claims(client));
}

}  // namespace

void measure_density(size_t sandboxes, Report& report) {
  OwnDaemon daemon;
  client::Client client = start_with_probe(daemon);

  const auto sum_own_pages = probe_command("checksum", 0, own_pages);
  std::vector<std::string> ids, checksums;
  Samples forks;
  const double free_before = free_kib();
  for (Pace pace(density_interval); ids.size() < sandboxes;) {
    pace.wait();
    const Stopwatch watch;
    ids.push_back(client.create("probe").id());
    forks.push_back(watch.microseconds());
    run_or_throw(client, ids.back(), probe_command("write", 0, own_pages, ids.size()));
    checksums.push_back(run_or_throw(client, ids.back(), sum_own_pages));
  }
  const double kib_per_vm = (free_before - free_kib()) / static_cast<double>(sandboxes);
  for (size_t index = 0; index < sandboxes; ++index) {
    if (run_or_throw(client, ids[index], sum_own_pages) != checksums[index]) {
      fail(ErrorCode::damaged, "the pages of sandbox ", ids[index], " have changed");
    }
  }
  if (std::set(checksums.begin(), checksums.end()).size() != sandboxes) {
    fail(ErrorCode::damaged, "two sandboxes see the same pages");
  }

  report.add("sandboxes", static_cast<double>(sandboxes));
  report.add("kib_per_vm", kib_per_vm);
  report.add("first_hundred_us", Samples(forks.begin(), forks.begin() + compared_forks));
  report.add("last_hundred_us", Samples(forks.end() - compared_forks, forks.end()));
  measure_claims_during_teardown(daemon, ids, report);
}

}  // namespace forkd::bench
