#include "vmm/growth_brake.h"

#include <sys/resource.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/proc_fields.h"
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

uint64_t available_bytes(int meminfo) {
  // It is the third line.
  std::array<char, 256> text{};
  const size_t size = check(::pread(meminfo, text.data(), text.size(), 0), "read /proc/meminfo");
  return proc_field({text.data(), size}, "MemAvailable") * kib;
}

}  // namespace

GrowthBrake::GrowthBrake(int meminfo, uint64_t floor_bytes) : meminfo_(meminfo), floor_bytes_(floor_bytes) {
  // The first comes later, so that a fork and a short command pay for none.
  kick_on_cpu_time(std::chrono::milliseconds(8), std::chrono::milliseconds(4));
}

void GrowthBrake::look() {
  const uint64_t faults = page_faults();
  if (faults - faults_at_last_room_ < faults_between_looks) return;
  engaged_ = available_bytes(meminfo_) < floor_bytes_;
  if (!engaged_) faults_at_last_room_ = faults;
}

}  // namespace forkd::vmm
