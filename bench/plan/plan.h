#pragma once

#include "bench/plan/advice.h"
#include "bench/plan/ramp.h"

// All that a run found.
namespace forkd::bench::plan {

// For the host that was measured.
struct Answer {
  double rate = 0;
  double sandboxes = 0;
  Settings settings;
};

struct Plan {
  Request request;
  HostSize host;
  std::string kvm;
  bool emulated = false;
  Mix mix;
  std::vector<Step> steps;

  std::optional<Limit> limit;    // Unless the ramp never broke.
  std::optional<Answer> answer;  // Unless no step held, or the host is emulated.
  std::optional<Estimate> estimate;
  std::vector<std::string> notes;
};

// The step that the costs of a sandbox are taken from, if there is one.
const Step* costed_step(const Plan& plan);
const Step* find_step(const Plan& plan, Phase phase);
// The objective held at the predicted load, and did not at the overload.
bool is_confirmed(const Plan& plan);
// Otherwise the ramp ended first, and the answer is a lower bound.
bool found_limit(const Plan& plan);
// For each arrival, over its whole life, without the planner's own.
double cpu_ms_per_sandbox(const Step& step, uint32_t cpus);
// For the rate that was asked about.
double hosts_needed(const Plan& plan, double rate_per_host);

std::string_view name_of(Phase phase);
std::string_view name_of(Verdict verdict);

}  // namespace forkd::bench::plan
