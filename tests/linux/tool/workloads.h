#pragma once

#include <cstdint>

#include "tests/linux/tool/resident.h"

// What residents do. One that finds wrong data says so on the console and ends, so that asking it fails.
namespace forkd::test {

// Fills memory with a pattern. Checks it for each answer, which is "PID ANSWERS_SO_FAR".
Answer hold_memory(uint64_t bytes, uint64_t seed);

// Wakes when the host name changes, and so as early as anything in a clone. Answers with the first random bytes that
// it then drew.
Answer witness_renewal();

// A periodic timer on each CPU. Some ticks after the host name changes, each prints "HOST: cpu N woke" on the console.
Answer sleep_on_each_cpu();

// Keeps a pattern in the vector registers of each CPU. Answers "intact" once each has checked them again.
Answer hold_vector_registers();

// Prints "HOST LINE_NUMBER" on the console without end.
Answer flood_console();

// Rewrites a file in laps, past the page cache, checking each block first. Answers "intact" after one more lap.
Answer write_and_verify();

}  // namespace forkd::test
