#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/probe_client.h"

namespace forkd::bench {
namespace {

// A daemon that is full gets as many requests again, while its sandboxes are used.
void measure_overload(OwnDaemon& daemon, size_t capacity, Report& report) {
  daemon.start({"--config", daemon.write_config(cat("limits.sandboxes = ", capacity, "\n"))});
  client::Client client = daemon.connect();
  Samples refusals, pings;
  for (const proto::Sandbox& admitted : create_at_once(client, "probe", capacity)) {
    const Stopwatch asked;
    try {
      client.create("probe");
      fail(ErrorCode::internal, "the daemon admitted a sandbox beyond its limit");
    } catch (const Refusal&) {
      refusals.push_back(asked.microseconds());
    }
    const Stopwatch pinged;
    run_or_throw(client, admitted.id(), {"ping"});
    pings.push_back(pinged.microseconds());
  }
  report.add("refusal_us", refusals);
  report.add("ping_while_full_us", pings);
}

}  // namespace

void measure_burst(size_t requests, Report& report) {
  OwnDaemon daemon;
  client::Client client = start_with_probe(daemon);

  const Stopwatch watch;
  const std::vector<proto::Sandbox> sandboxes = create_at_once(client, "probe", requests);
  const std::chrono::duration<double> took = std::chrono::duration<double, std::micro>(watch.microseconds());
  size_t answering = 0;
  for (const proto::Sandbox& sandbox : sandboxes)
    answering += run_or_throw(client, sandbox.id(), {"ping"}) == "pong\n" ? 1 : 0;
  report.add("requests", static_cast<double>(requests));
  report.add("lost", static_cast<double>(requests - answering));
  report.add("vms_per_s", static_cast<double>(requests) / took.count());
  measure_overload(daemon, requests / 2, report);
}

}  // namespace forkd::bench
