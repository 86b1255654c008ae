#pragma once

#include <cstdint>
#include <span>
#include <string>

// Incompressible data that host and guest can each make from a seed. No two seeds or places give the same word.
namespace forkd::test {

// The finaliser of SplitMix64.
constexpr uint64_t pattern_word(uint64_t seed, uint64_t index) {
  uint64_t word = (seed << 36) + index + 1;
  word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
  word = (word ^ word >> 27) * 0x94d049bb133111eb;
  return word ^ word >> 31;
}

inline void fill_pattern(std::span<uint64_t> words, uint64_t seed, uint64_t index = 0) {
  for (uint64_t& word : words) word = pattern_word(seed, index++);
}

inline bool holds_pattern(std::span<const uint64_t> words, uint64_t seed, uint64_t index = 0) {
  for (const uint64_t word : words) {
    if (word != pattern_word(seed, index++)) return false;
  }
  return true;
}

}  // namespace forkd::test
