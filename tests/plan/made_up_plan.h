#pragma once

#include "bench/plan/plan.h"

// Inputs for the planner's plain functions, with round numbers.
namespace forkd::test {

// p99 within 100 ms, for sandboxes that live 5 s, from 50 a second.
bench::plan::Request made_up_request();
// Three parts of 256 MiB with one vCPU, and one of 1 GiB with two.
bench::plan::Mix made_up_mix();
// A thousand arrivals, of which `late` took 500 ms and the others 2 ms. Each sandbox costs the host 10 MiB.
bench::plan::Step made_up_step(double rate, size_t late = 0, bench::plan::Phase phase = bench::plan::Phase::ramp);
// Two CPUs that held 100 a second and broke at 110, with a check that confirmed it.
bench::plan::Plan made_up_plan();

}  // namespace forkd::test
