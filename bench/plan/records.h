#pragma once

#include "bench/plan/plan.h"

// A plan for programs to read. What was not measured, or never ended, is null in JSON and empty in CSV.
namespace forkd::bench::plan {

std::string to_json(const Plan& plan);
// A row for each step, with the same fields as the JSON's `steps`.
std::string to_csv(const Plan& plan);

}  // namespace forkd::bench::plan
