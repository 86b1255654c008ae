#include "tests/plan/made_up_plan.h"

#include "base/units.h"

namespace forkd::test {

using namespace bench::plan;

Request made_up_request() {
  return parse_request({});
}

Mix made_up_mix() {
  const Seconds ready(0.001), done(0.002);
  return {{{"base", 0.75}, 1, 256 * mib, mib, ready, done}, {{"acme@db:1.2", 0.25}, 2, gib, mib, ready, done}};
}

Step made_up_step(double rate, size_t late, Phase phase) {
  constexpr size_t arrivals = 1000;
  const auto alive = static_cast<uint32_t>(5 * rate);
  Step step{.phase = phase, .rate = rate, .latencies_ms = bench::Samples(late, 500)};
  step.latencies_ms.resize(arrivals, 2);
  step.mean_sandboxes = step.peak_sandboxes = alive;
  step.cpu = {.busy = 0.8, .daemon_thread = 0.1};
  step.memory = {.sandboxes = alive, .shared_bytes = gib, .private_bytes = 8 * mib, .host_bytes = 10 * mib};
  return step;
}

Plan made_up_plan() {
  Plan plan{.request = made_up_request(), .host = {2, 24 * gib}, .kvm = "kvm_amd", .mix = made_up_mix()};
  plan.steps = {made_up_step(100), made_up_step(110, 50), made_up_step(80, 0, Phase::check),
                made_up_step(120, 100, Phase::overload)};
  plan.limit = find_limit(plan.steps[1], plan.request.objective);
  plan.answer = {80, 400, advise(plan.request, plan.mix, plan.steps[0].memory, plan.host, 500, 80)};
  plan.estimate = extrapolate(plan.request, plan.mix, plan.steps[0], *plan.limit, 2, {64, 256 * gib});
  return plan;
}

}  // namespace forkd::test
