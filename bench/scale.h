#pragma once

#include <cstddef>

#include "bench/report.h"

namespace forkd::bench {

// Times the same work on a host of `size` tenants and on one of ten times as many. docs/limits.md has the method.
void measure_scale(size_t size, Report& report);

}  // namespace forkd::bench
