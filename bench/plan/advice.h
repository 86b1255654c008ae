#pragma once

#include <map>

#include "bench/plan/request.h"
#include "bench/plan/step.h"

// From measurements to settings, and to estimates for other hosts. All are plain functions.
namespace forkd::bench::plan {

// One snapshot of the mix, with what it showed on an idle host.
struct Guest {
  Share share;
  uint32_t vcpus = 1;
  uint64_t memory_bytes = 0;
  uint64_t private_bytes = 0;
  Seconds until_ready{};
  Seconds until_done{};  // With its first command.
};
using Mix = std::vector<Guest>;

Seconds mean_time_until_done(const Mix& mix);
// How long a sandbox stays: its lifetime, or until its first command has ended.
Seconds mean_residence(const Mix& mix, Seconds lifetime);

struct PoolSize {
  uint32_t min = 0;
  uint32_t max = 0;
  bool operator==(const PoolSize&) const = default;
};
using Pools = std::map<std::string, PoolSize>;  // By snapshot.

// The minimum is what the daemon would grow a pool to, so that the first burst after a lull finds it ready.
Pools size_pools(const Mix& mix, double rate);

struct Settings {
  uint32_t sandboxes = 0;
  std::optional<uint32_t> queue;
  double growth_reserve = 0;
  double memory_overcommit = 0;
  double vcpu_overcommit = 0;
  Pools pools;
};

// Admits up to `sandboxes`, and keeps the other limits from refusing sooner. Without a rate, it leaves out all
// that depends on time.
Settings advise(const Request& request, const Mix& mix, const MemoryUse& memory, const HostSize& host,
                uint32_t sandboxes, std::optional<double> rate);

// As many as were seen to meet the objective, and enough for the swings of a Poisson population around `predicted`.
uint32_t admission_limit(double predicted, uint32_t seen, uint32_t ceiling);

// For forkd's configuration file.
std::string to_toml(const Settings& settings);

struct Bound {
  std::string resource;
  double sandboxes = 0;
};

struct Estimate {
  HostSize host;
  std::vector<Bound> bounds;  // The lowest first.
  std::optional<double> rate;
  Settings settings;
};

// `held` is the fastest step that did, and `limit` what ended the ramp.
Estimate extrapolate(const Request& request, const Mix& mix, const Step& held, const Limit& limit, uint32_t cpus,
                     const HostSize& target);
// For an emulated host, whose times say nothing.
Estimate extrapolate_memory(const Request& request, const Mix& mix, const MemoryUse& memory, const HostSize& target);

}  // namespace forkd::bench::plan
