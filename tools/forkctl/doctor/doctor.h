#pragma once

#include <string>

#include "client/client.h"
#include "tools/forkctl/output/report.h"

namespace forkd::forkctl {

// Prints what this host can do, and how to mend what it cannot. Needs no daemon. Returns the status to exit with.
int run_doctor(const std::string& socket_path, Format format);

struct SelfTestOptions {
  std::string snapshot;  // A Linux snapshot to check with. If it is empty, one is built.
  bool no_linux = false;
};

// Checks that the daemon's forks are correct on this hardware. Returns the status to exit with.
int run_self_test(client::Client& client, const SelfTestOptions& options, Format format);

}  // namespace forkd::forkctl
