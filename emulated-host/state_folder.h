#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"

namespace forkd::emulated {

// The part of a daemon's state folder that belongs to its emulated host.
class StateFolder {
 public:
  // Creates what is missing. If another daemon uses the folder, the error is ErrorCode::conflict. Waits for
  // the emulated host of a daemon that was killed.
  explicit StateFolder(const std::string& path);

  // A sparse ext4 image.
  const std::string& disk_path() const { return disk_path_; }
  // How much the image can still grow.
  uint64_t free_bytes() const;
  // The image is locked for as long as any process holds a copy of this descriptor.
  int lock() const { return lock_.get(); }
  // The same at each boot on one machine, so that the snapshots on the disk stay usable.
  uint32_t tsc_khz() const { return tsc_khz_; }

 private:
  std::string disk_path_;
  Fd folder_;  // Locked by the daemon alone.
  Fd lock_;
  uint32_t tsc_khz_ = 0;
};

}  // namespace forkd::emulated
