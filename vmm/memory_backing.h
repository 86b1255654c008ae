#pragma once

#include <span>
#include <vector>

#include "base/fd.h"
#include "base/mapping.h"
#include "proto/vmm.pb.h"

namespace forkd::vmm {

// A userfaultfd for missing and minor faults on shared memory, made through `device` (/dev/userfaultfd) if that is
// open. Empty if the host does not allow one.
Fd make_userfaultfd(int device);

// The host's side of guest memory: a fixed range that starts unmapped and is then mapped privately, once. So the
// pages that the guest or a device changed are exactly this process's anonymous pages in that range.
class MemoryBacking {
 public:
  explicit MemoryBacking(uint64_t bytes);

  std::span<std::byte> range() const { return range_; }

  void map_zeros();
  void map(const proto::Restore& request, const proto::RestorePlan& plan, std::span<const Fd> files, int userfaultfd);

 private:
  std::span<std::byte> pages(const proto::PageRun& run) const;
  void map_range(std::span<std::byte> part, int file);

  std::span<std::byte> range_;
  std::vector<Mapping> mappings_;
};

// A child process whose copy-on-write view keeps guest memory as it is now, for the daemon to read. It does nothing
// else, and ends with this object or this process.
class MemoryHolder {
 public:
  MemoryHolder();
  pid_t pid() const { return pid_; }

 private:
  pid_t pid_;
  Fd lifeline_;
};

}  // namespace forkd::vmm
