#include "emulated-host/tsc_rate.h"

#include <chrono>
#include <cmath>
#include <ctime>
#include <thread>

namespace forkd::emulated {
namespace {

struct TscReading {
  uint64_t ticks = 0;
  double milliseconds = 0;
};

uint64_t read_tsc() {
  __builtin_ia32_lfence();
  return __builtin_ia32_rdtsc();
}

// Of many tries, the quickest is one that nothing interrupted.
TscReading read_both_clocks() {
  constexpr int tries = 200;
  TscReading best;
  uint64_t quickest = UINT64_MAX;
  for (int i = 0; i < tries; ++i) {
    timespec time{};
    const uint64_t before = read_tsc();
    ::clock_gettime(CLOCK_MONOTONIC_RAW, &time);  // The only clock that NTP does not slew.
    const uint64_t spent = read_tsc() - before;
    if (spent >= quickest) continue;
    quickest = spent;
    best = {before + spent / 2, static_cast<double>(time.tv_sec) * 1e3 + static_cast<double>(time.tv_nsec) / 1e6};
  }
  return best;
}

}  // namespace

uint32_t measure_tsc_khz() {
  const TscReading start = read_both_clocks();
  std::this_thread::sleep_for(std::chrono::milliseconds(40));
  const TscReading end = read_both_clocks();
  const double khz = static_cast<double>(end.ticks - start.ticks) / (end.milliseconds - start.milliseconds);
  constexpr uint32_t step_khz = 100;
  return static_cast<uint32_t>(std::lround(khz / step_khz)) * step_khz;
}

uint32_t choose_tsc_khz(uint32_t measured_khz, std::optional<uint32_t> earlier_khz) {
  // Wide enough for this machine's kernel to calibrate differently after a reboot. NTP slews clocks by as much.
  constexpr double tolerance = 500e-6;
  const bool agrees = earlier_khz && std::abs(static_cast<double>(*earlier_khz) / measured_khz - 1) <= tolerance;
  return agrees ? *earlier_khz : measured_khz;
}

}  // namespace forkd::emulated
