#pragma once

#include <cstdint>

namespace forkd::daemon {

// What becomes of running sandboxes when the daemon is asked to stop.
enum class OnStop : uint8_t { pause, keep, remove };

}  // namespace forkd::daemon
