#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bench/report.h"

// What was measured at one arrival rate.
namespace forkd::bench::plan {

// The latency of an arrival that was refused, failed or got no answer.
constexpr double never_ms = std::numeric_limits<double>::infinity();

struct Limit {
  std::string resource;  // docs/capacity.md lists them.
  std::string evidence;
};

struct CpuUse {
  // Shares of all CPUs' time.
  double busy = 0;
  double stolen = 0;  // By a hypervisor.
  double io_wait = 0;
  // Shares of one CPU's time.
  double daemon_thread = 0;  // The busiest.
  double generator = 0;

  uint32_t daemon_loops = 1;
};

struct MemoryUse {
  uint32_t sandboxes = 0;  // That lived when it was read.
  uint32_t parked = 0;
  uint64_t shared_bytes = 0;  // The caches of snapshots.
  // For each sandbox.
  double private_bytes = 0;
  // The private memory, and what the kernel and the daemon hold for it. Nothing if it could not be measured.
  std::optional<double> host_bytes;
  double disk_bytes = 0;
  double tasks = 0;
  std::map<std::string, double> private_bytes_by_snapshot;
};

enum class Phase : uint8_t { ramp, check, overload, memory };

struct Step {
  Phase phase = Phase::ramp;
  double rate = 0;

  Samples latencies_ms;       // Of each arrival, from the time for which it was scheduled, as the objective counts it.
  Samples ready_ms;           // Likewise, until the sandbox was ready, of those that were.
  Samples later_commands_ms;  // From the end of a pause.
  Samples lags_ms;            // How late the generator sent each arrival.
  size_t claims = 0;
  std::map<std::string, size_t> refusals;  // By resource.
  size_t failures = 0;
  std::string first_failure;

  double mean_sandboxes = 0;
  uint32_t peak_sandboxes = 0;
  CpuUse cpu;
  MemoryUse memory;

  std::optional<Limit> stopped;  // For the host's sake, or with too few sandboxes to start from.
  bool gave_up = false;          // So many arrivals had missed that the rest could not change the verdict.
};

}  // namespace forkd::bench::plan
