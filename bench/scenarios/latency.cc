#include <unistd.h>

#include <sstream>

#include "base/file.h"
#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/probe_client.h"
#include "bench/rig.h"

namespace forkd::bench {
namespace {

constexpr const char* scheduler_statistics = "/proc/schedstat";

// How long all CPUs together have run something since the host booted. See Documentation/scheduler/sched-stats.rst.
double busy_microseconds() {
  constexpr int running_time_field = 7;
  std::istringstream words(read_file(scheduler_statistics));
  double total_ns = 0;
  for (std::string word; words >> word;) {
    if (!word.starts_with("cpu")) continue;
    double number = 0;
    for (int field = 0; field < running_time_field; ++field) words >> number;
    total_ns += number;
  }
  return total_ns / std::milli::den;
}

// A request that a slower tier had to serve counts all the same.
void measure_tier(Rig& rig, proto::Sandbox::Tier tier, const std::string& name, const Argv& command,
                  const LatencyOptions& options, Report& report) {
  rig.serve_from(tier);
  Samples answered, command_ended, second_command, jobs, cycles;
  size_t other_tier = 0;
  Pace pace(options.interval);
  for (size_t count = 0; count < options.requests; ++count) {
    pace.wait();
    const Stopwatch watch;
    const proto::Sandbox sandbox = rig.create();
    answered.push_back(watch.microseconds());
    run_or_throw(rig.tenant(), sandbox.id(), command);
    command_ended.push_back(watch.microseconds());
    pace.wait();
    const Stopwatch again;
    run_or_throw(rig.tenant(), sandbox.id(), command);
    second_command.push_back(again.microseconds());
    other_tier += sandbox.tier() != tier ? 1 : 0;
    rig.tenant().remove(sandbox.id());
  }

  const bool sees_cycles = ::access(scheduler_statistics, R_OK) == 0;
  pace.wait();
  for (size_t count = 0; count < options.requests; ++count) {
    const double busy_before = sees_cycles ? busy_microseconds() : 0;
    const Stopwatch watch;
    const proto::Sandbox sandbox = rig.run_job(command);
    jobs.push_back(watch.microseconds());
    other_tier += sandbox.tier() != tier ? 1 : 0;
    rig.tenant().remove(sandbox.id());
    // The teardown and the refill fall into this rest.
    pace.wait();
    if (sees_cycles) cycles.push_back(busy_microseconds() - busy_before);
  }

  report.add_cost(name, answered);
  report.add_cost(name + "_and_command", command_ended);
  report.add_cost(name + "_second_command", second_command);
  report.add_cost(name + "_job", jobs);
  if (sees_cycles) report.add_cost(name + "_cycle", cycles);
  report.add(name + "_other_tier", static_cast<double>(other_tier));
}

}  // namespace

void measure_latency(const GuestFiles& guest, const LatencyOptions& options, Report& report) {
  report.add("memory_bytes", static_cast<double>(guest.memory_bytes));
  report.add("interval_ms", static_cast<double>(options.interval.count()));
  Rig rig(guest);
  measure_tier(rig, proto::Sandbox::CLAIM, "claim", guest.empty_command(), options, report);
  measure_tier(rig, proto::Sandbox::FORK, "fork", guest.empty_command(), options, report);
  measure_tier(rig, proto::Sandbox::SCRATCH, "scratch", guest.empty_command(), options, report);
}

}  // namespace forkd::bench
