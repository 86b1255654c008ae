#pragma once

#include <cstdint>
#include <optional>

// QEMU passes this machine's time stamp counter through. The emulated kernel's own calibration of it varies from boot
// to boot by more than a snapshot tolerates, so it is told the rate instead.
namespace forkd::emulated {

// Good to a few parts per million, and rounded to 100 kHz.
uint32_t measure_tsc_khz();

// The rate of earlier boots, if it is this machine's within the error of measuring. Else the measured one.
uint32_t choose_tsc_khz(uint32_t measured_khz, std::optional<uint32_t> earlier_khz);

}  // namespace forkd::emulated
