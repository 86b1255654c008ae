#pragma once

#include <sys/statvfs.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/error.h"

namespace forkd {

struct DiskSpace {
  uint64_t available_above(uint64_t floor_bytes) const {
    return available_bytes - std::min(available_bytes, floor_bytes);
  }

  uint64_t total_bytes = 0;
  uint64_t available_bytes = 0;
};

// Of the file system that holds `path`.
inline DiskSpace disk_space(const std::string& path) {
  struct statvfs disk{};
  check(::statvfs(path.c_str(), &disk), "examine ", path);
  return {.total_bytes = disk.f_blocks * disk.f_frsize, .available_bytes = disk.f_bavail * disk.f_frsize};
}

}  // namespace forkd
