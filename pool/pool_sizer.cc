#include "pool/pool_sizer.h"

#include <algorithm>
#include <cmath>

namespace forkd::pool {
namespace {

using Seconds = PoolSizer::Seconds;

constexpr Seconds rise_time{1};
constexpr Seconds fall_time{5};
// Covers requests that come in clumps, and refills that give way to them.
constexpr Seconds slack_time{0.1};
constexpr double refill_weight = 0.25;
// Arrivals are taken for a Poisson process, whose count seldom exceeds its mean by more.
constexpr double deviations = 3;

}  // namespace

void PoolSizer::note_arrival(TimePoint now) {
  const Seconds gap = now - std::min(now, last_arrival_);
  recent_rate_ = recent_rate_ * std::exp(-gap / rise_time) + 1 / rise_time.count();
  peak_rate_ = std::max(recent_rate_, peak_rate_ * std::exp(-gap / fall_time));
  last_arrival_ = now;
}

void PoolSizer::note_refill(Seconds took) {
  refill_time_ = refill_time_ == Seconds::zero() ? took : refill_time_ + refill_weight * (took - refill_time_);
}

uint32_t PoolSizer::target(TimePoint now, uint32_t min, uint32_t max) const {
  const Seconds quiet = now - std::min(now, last_arrival_);
  const double expected = peak_rate_ * std::exp(-quiet / fall_time) * (2 * refill_time_ + slack_time).count();
  const double wanted = std::round(expected + deviations * std::sqrt(expected));
  return static_cast<uint32_t>(std::clamp<double>(wanted, min, max));
}

}  // namespace forkd::pool
