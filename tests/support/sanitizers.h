#pragma once

#include "tests/support/skip.h"

// Each sanitizer's runtime has this.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] void __sanitizer_print_stack_trace();

namespace forkd::test {

// Whether a process's memory says what it holds on to. Says so loudly if not.
inline bool memory_can_be_judged() {
  if (&__sanitizer_print_stack_trace == nullptr) return true;
  report_skip("memory is not judged, since a sanitizer holds what has been freed, and a shadow of it");
  return false;
}

}  // namespace forkd::test
