#pragma once

#include <catch2/catch.hpp>
#include <iostream>
#include <string>

namespace forkd::test {

// Says that the current case leaves out some or all of its checks, and why. The caller then has to leave them out.
// list-skips repeats the line below CTest's summary. WARN would wrap it, and does not name the case on the same line.
inline void report_skip(const std::string& reason) {
  std::cout << "SKIPPED " << Catch::getResultCapture().getCurrentTestName() << ": " << reason << std::endl;
  // A case without any assertion would fail.
  SUCCEED();
}

}  // namespace forkd::test
