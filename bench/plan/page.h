#pragma once

#include "bench/plan/plan.h"

namespace forkd::bench::plan {

// One page that loads nothing, and has no script.
std::string to_html(const Plan& plan);

}  // namespace forkd::bench::plan
