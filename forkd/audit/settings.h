#pragma once

#include "base/units.h"

namespace forkd::audit {

// docs/audit.md describes each.
struct Settings {
  bool enabled = true;
  uint64_t keep_bytes = 256 * mib;  // For each tenant.
  uint64_t guest_bytes_per_minute = 1 * mib;
};

}  // namespace forkd::audit
