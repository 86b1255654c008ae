#pragma once

#include <vector>

#include "base/fd.h"

namespace forkd::forkctl {

// Blocks these signals, and SIGHUP unless it is ignored. Returns a descriptor that is readable while one is pending.
Fd take_signals(const std::vector<int>& numbers);
int next_signal(const Fd& signals);

}  // namespace forkd::forkctl
