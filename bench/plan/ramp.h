#pragma once

#include <span>

#include "bench/plan/request.h"
#include "bench/plan/step.h"

// Judges steps, and chooses the next. All are plain functions of what was measured.
namespace forkd::bench::plan {

// The prediction is this share of the highest rate that held, which puts that rate about midway between the two
// loads of the check.
constexpr double safety_margin = 0.8;
constexpr double overload_factor = 1.5;

enum class Verdict : uint8_t { held, broke, stopped };

size_t count_refusals(const Step& step);
// Arrivals that were late, refused or failed.
size_t count_misses(const Step& step, const Objective& objective);
Verdict judge(const Step& step, const Objective& objective);

// Long enough for the percentile to rest on several arrivals.
Seconds measuring_time(const Request& request, double rate);
// Whether a step of so many arrivals can end early.
bool is_hopeless(size_t misses, double arrivals, const Objective& objective);

// A step starts with `wanted` sandboxes. It replaces those that are refused or fail, up to a twentieth of that.
bool keeps_filling(size_t wanted, size_t held, size_t lost);
// Why it has too few, if so. It would otherwise hold at a density that it never had.
std::optional<Limit> find_shortfall(size_t wanted, size_t held, size_t refused, size_t failed);

struct Bracket {
  const Step* held = nullptr;    // The fastest that did.
  const Step* broken = nullptr;  // The slowest above that, which broke or was stopped.
};
Bracket find_bracket(std::span<const Step> steps, const Objective& objective);

// Doubles or halves until the limit lies between two steps, and then bisects. Nothing once it is found.
// `residence` is how long a sandbox stays.
std::optional<double> next_rate(std::span<const Step> steps, const Request& request, Seconds residence);

// Why a step did not hold.
Limit find_limit(const Step& broken, const Objective& objective);

}  // namespace forkd::bench::plan
