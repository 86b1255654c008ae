#pragma once

#include "base/async/task.h"

namespace forkd {

enum class ReadyFor : uint8_t { reading, writing };

// Returns false if the deadline came first. It watches a copy of the descriptor.
Task<bool> until_ready(int fd, ReadyFor use, Clock::time_point deadline = Clock::time_point::max());

}  // namespace forkd
