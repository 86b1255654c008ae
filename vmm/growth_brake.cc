#include "vmm/growth_brake.h"

#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"
#include "base/units.h"
#include "vmm/kick.h"

namespace forkd::vmm {
namespace {

// A fault takes at most a page, so a guest that only works on what it has is never held.
constexpr uint64_t faults_between_looks = mib / page_bytes;

uint64_t page_faults() {
  rusage usage{};
  check(::getrusage(RUSAGE_SELF, &usage), "count page faults");
  return usage.ru_minflt + usage.ru_majflt;  // NOLINT(cppcoreguidelines-pro-type-union-access)
}

}  // namespace

GrowthBrake::GrowthBrake(const MemoryGauge& memory, uint64_t floor_bytes) : memory_(memory) {
  set_floor(floor_bytes);
  // The first comes later, so that a fork and a short command pay for none.
  kick_on_cpu_time(std::chrono::milliseconds(8), std::chrono::milliseconds(4));
}

void GrowthBrake::set_floor(uint64_t floor_bytes) {
  floor_bytes_ = floor_bytes;
  first_total_bytes_ = memory_.read().total_bytes;
}

void GrowthBrake::look() {
  const uint64_t faults = page_faults();
  if (faults - faults_at_last_room_ < faults_between_looks) return;
  const MemoryLevel level = memory_.read();
  // A limit that is lowered later lowers the daemon's floor, and a guest must not wait above that.
  const double shrunk = std::min(1.0, static_cast<double>(level.total_bytes) / static_cast<double>(first_total_bytes_));
  engaged_ = static_cast<double>(level.available_bytes) < static_cast<double>(floor_bytes_) * shrunk;
  if (!engaged_) faults_at_last_room_ = faults;
}

}  // namespace forkd::vmm
