#pragma once

#include <string>
#include <vector>

#include "base/child.h"
#include "tests/client/mock_daemon.h"

namespace forkd::test {

struct ForkctlResult {
  int status;
  std::string out;
  std::string err;
};

// Starts the real forkctl, with FORKD_SOCKET naming `socket`.
Child start_forkctl(const std::string& socket, std::vector<std::string> arguments, int in, int out, int err);

ForkctlResult run_forkctl(const std::string& socket, const std::vector<std::string>& arguments,
                          std::string_view input = "");

inline ForkctlResult run_forkctl(const MockDaemon& daemon, const std::vector<std::string>& arguments,
                                 std::string_view input = "") {
  return run_forkctl(daemon.socket_path(), arguments, input);
}

}  // namespace forkd::test
