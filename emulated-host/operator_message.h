#pragma once

#include <cstdio>
#include <string>

namespace forkd::emulated {

// Goes to standard error, between the lines of the daemon's log.
inline void tell_operator(const std::string& message) {
  static_cast<void>(std::fprintf(stderr, "emulated-host: %s\n", message.c_str()));
}

}  // namespace forkd::emulated
