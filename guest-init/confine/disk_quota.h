#pragma once

#include <cstdint>

#include "base/fd.h"

namespace forkd::guest {

// Limits what can be added to the root disk, by giving all of its other free blocks to a file without a name.
//
// That works for every user and mount, and `df` shows it. It also fixes which blocks can be written, so files that
// come and go do not make the host store more and more.
class DiskQuota {
 public:
  // A new quota counts from now, and setting the same one again changes nothing. Zero means no quota.
  void set(uint64_t bytes);

 private:
  uint64_t bytes_ = 0;
  // The file's one descriptor is queued on this socket, where /proc does not lead to it.
  Fd ballast_;
};

}  // namespace forkd::guest
