#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "tools/builder/builder.h"

namespace forkd::bench {
namespace {

constexpr uint32_t pool_size = 8;

// A request that a slower tier had to serve counts all the same.
void measure_tier(client::Client& client, proto::Sandbox::Tier tier, const std::string& name,
                  const LatencyOptions& options, Report& report) {
  Samples answered, command_ended;
  size_t other_tier = 0;
  proto::SandboxOptions with_allowlist;
  with_allowlist.add_allow("*.example.org:443");
  Pace pace(options.interval);
  for (size_t count = 0; count < options.requests; ++count) {
    pace.wait();
    const Stopwatch watch;
    const proto::Sandbox sandbox = client.create("probe", with_allowlist);
    answered.push_back(watch.microseconds());
    run_or_throw(client, sandbox.id(), {"ping"});
    command_ended.push_back(watch.microseconds());
    other_tier += sandbox.tier() != tier ? 1 : 0;
    client.remove(sandbox.id());
  }
  report.add(name + "_us", answered);
  report.add(name + "_and_command_us", command_ended);
  report.add(name + "_other_tier", static_cast<double>(other_tier));
}

}  // namespace

void measure_latency(const LatencyOptions& options, Report& report) {
  report.add("memory_bytes", static_cast<double>(options.memory_bytes));
  report.add("interval_ms", static_cast<double>(options.interval.count()));
  OwnDaemon daemon;
  const std::string config = daemon.write_config(
      "[default_quota]\nsandboxes = 100\nmemory = '1024G'\ndisk = '100G'\ncreations_per_second = 100000\n");
  daemon.start({"--config", config});
  client::Client admin = daemon.connect();
  builder::build_probe(admin, "probe", {.memory_bytes = options.memory_bytes});
  const std::string key = admin.create_key("bench").secret();
  const auto measure = [&](proto::Sandbox::Tier tier, const std::string& name) {
    client::Client tenant = daemon.connect();
    tenant.authenticate(key);
    measure_tier(tenant, tier, name, options, report);
  };

  admin.set_pool("probe", pool_size);
  await_refills(admin, 1, pool_size);
  measure(proto::Sandbox::CLAIM, "claim");

  admin.remove_pool("probe");
  measure(proto::Sandbox::FORK, "fork");

  daemon.start({"--config", config, "--shells", "0"});
  measure(proto::Sandbox::SCRATCH, "scratch");
}

}  // namespace forkd::bench
