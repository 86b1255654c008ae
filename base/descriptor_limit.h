#pragma once

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/error.h"
#include "base/fd.h"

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

// Makes room for so many descriptors, within the limit, by copying `any_open` to the last of them. Call it before a
// second thread starts: from then on, each doubling of the kernel's table waits for an RCU grace period.
inline void grow_descriptor_table(int any_open, rlim_t count) {
  const Fd last(::fcntl(any_open, F_DUPFD_CLOEXEC, static_cast<int>(std::min(count, descriptor_limit().rlim_cur) - 1)));
}

}  // namespace forkd
