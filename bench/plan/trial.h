#pragma once

#include "bench/plan/site.h"

// Puts load on a daemon, and measures. Each function leaves no sandbox behind.
namespace forkd::bench::plan {

// Runs each snapshot's command a few times on the idle host. Throws if it fails.
Mix try_workload(Site& site, const Request& request);

// One step of Poisson arrivals. `admitted` is the limit on sandboxes of the settings that are being checked.
Step run_step(Site& site, const Request& request, const Mix& mix, Phase phase, double rate,
              std::optional<uint32_t> admitted = std::nullopt);

// Holds a few sandboxes that have run the command, and takes no times.
Step measure_memory_alone(Site& site, const Request& request, const Mix& mix);

}  // namespace forkd::bench::plan
