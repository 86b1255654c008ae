#pragma once

#include <catch2/catch.hpp>

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): AddressSanitizer's own, if it is linked.
extern "C" [[gnu::weak]] void __asan_init();

namespace forkd::test {

// Whether a process's memory says what it holds on to. Says so loudly if not.
inline bool memory_can_be_judged() {
  if (&__asan_init == nullptr) return true;
  WARN("SKIPPED: a check of memory, since AddressSanitizer keeps what has been freed");
  return false;
}

}  // namespace forkd::test
