#include "bench/plan/plan.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace forkd::bench::plan {

const Step* costed_step(const Plan& plan) {
  return plan.emulated ? find_step(plan, Phase::memory) : find_bracket(plan.steps, plan.request.objective).held;
}

const Step* find_step(const Plan& plan, Phase phase) {
  const auto found = std::ranges::find(plan.steps, phase, &Step::phase);
  return found == plan.steps.end() ? nullptr : &*found;
}

bool found_limit(const Plan& plan) {
  return plan.limit && plan.limit->resource != "max_sandboxes";
}

bool is_confirmed(const Plan& plan) {
  // The advised settings would refuse the overload on any host.
  if (!found_limit(plan)) return false;
  const Step *check = find_step(plan, Phase::check), *overload = find_step(plan, Phase::overload);
  return check != nullptr && overload != nullptr && judge(*check, plan.request.objective) == Verdict::held &&
         judge(*overload, plan.request.objective) != Verdict::held;
}

double cpu_ms_per_sandbox(const Step& step, uint32_t cpus) {
  return std::max(step.cpu.busy * cpus - step.cpu.generator, 0.0) * std::milli::den / step.rate;
}

double hosts_needed(const Plan& plan, double rate_per_host) {
  return std::ceil(plan.request.rate / rate_per_host);
}

std::string_view name_of(Phase phase) {
  return std::array{"ramp", "check", "overload", "memory"}.at(static_cast<size_t>(phase));
}

std::string_view name_of(Verdict verdict) {
  return std::array{"held", "broke", "stopped"}.at(static_cast<size_t>(verdict));
}

}  // namespace forkd::bench::plan
