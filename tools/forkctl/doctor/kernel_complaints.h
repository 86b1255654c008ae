#pragma once

#include <sstream>
#include <string>

namespace forkd::forkctl::self_test {

// The lines of a kernel's log that tell of a stall, a lockup, an unstable clock, a failed I/O or a bug.
inline std::string kernel_complaints(const std::string& log) {
  std::istringstream lines(log);
  std::string complaints;
  for (std::string line; std::getline(lines, line);) {
    for (const char* sign : {"lockup", "detected stall", "starved", "blocked for more", "timekeeping watchdog",
                             "I/O error", "EXT4-fs error", "BUG:", "WARNING: CPU", "Call Trace", "unchecked MSR"}) {
      if (line.find(sign) != std::string::npos) complaints += line + "\n";
    }
  }
  return complaints;
}

}  // namespace forkd::forkctl::self_test
