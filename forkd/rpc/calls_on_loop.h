#pragma once

#include <cstddef>

namespace forkd::daemon {

// How many calls the caller's event loop is serving.
inline size_t& calls_on_this_loop() {
  static thread_local size_t count = 0;
  return count;
}

}  // namespace forkd::daemon
