#pragma once

#include <string>

#include "tools/forkctl/report.h"

namespace forkd::forkctl {

// Prints what this host can do, and how to mend what it cannot. Needs no daemon. Returns the status to exit with.
int run_doctor(const std::string& socket_path, Format format);

}  // namespace forkd::forkctl
