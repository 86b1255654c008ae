#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

// Randomness from the kernel.
namespace forkd {

void fill_random(std::span<std::byte> buffer);
std::string random_bytes(size_t count);
uint64_t random_u64();

// Sixteen hexadecimal digits.
std::string random_id();

}  // namespace forkd
