#pragma once

#include <cstdint>

namespace forkd::vmm::msr {

constexpr uint32_t tsc = 0x10;
constexpr uint32_t misc_enable = 0x1a0;
constexpr uint32_t first_variable_mtrr = 0x200;
constexpr uint32_t variable_mtrr_count = 16;
constexpr uint32_t mtrr_default_type = 0x2ff;
constexpr uint32_t tsc_deadline = 0x6e0;

}  // namespace forkd::vmm::msr
