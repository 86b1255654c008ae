#pragma once

#include <sys/resource.h>

#include "base/error.h"

// How many files this process may have open.
namespace forkd {

inline rlimit descriptor_limit() {
  rlimit limit{};
  check(::getrlimit(RLIMIT_NOFILE, &limit), "read the limit on open files");
  return limit;
}

// As far as the hard limit allows.
inline void raise_descriptor_limit() {
  rlimit limit = descriptor_limit();
  limit.rlim_cur = limit.rlim_max;
  check(::setrlimit(RLIMIT_NOFILE, &limit), "raise the limit on open files");
}

}  // namespace forkd
