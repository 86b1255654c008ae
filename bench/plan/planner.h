#pragma once

#include "bench/plan/request.h"

namespace forkd::bench::plan {

// `forkd-bench plan`. Progress goes to standard error, and the report to standard output.
void run(const Arguments& arguments);

}  // namespace forkd::bench::plan
