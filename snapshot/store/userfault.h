#pragma once

#include <cstdint>
#include <vector>

#include "base/fd.h"

namespace forkd::snapshot {

// The userfaultfd of a VMM, in pages of its guest's memory.
class Userfault {
 public:
  enum class Source : uint8_t { cache, zeros };
  enum class Obstacle : uint8_t {
    none,
    present,       // The next page is mapped already.
    unregistered,  // The range is not within one registered mapping.
    busy,          // The address space is changing.
    exited,
  };
  struct Mapped {
    uint32_t pages;
    Obstacle obstacle;  // Only if no page was mapped.
  };

  Userfault(Fd fd, uint32_t guest_pages) : fd_(std::move(fd)), guest_pages_(guest_pages) {}

  int fd() const { return fd_.get(); }

  // Some of the pages that threads wait for. Any other event, or an address outside the guest's memory, is
  // ErrorCode::guest_failed.
  std::vector<uint32_t> read_faults();
  // Maps pages from the start of the range, read-only, and wakes whoever waits for them.
  Mapped map(Source source, uint32_t first, uint32_t count);
  // The thread faults again if the page is still not there.
  void wake(uint32_t first, uint32_t count);
  // Leaves all further faults to the kernel.
  void unregister();

 private:
  Fd fd_;
  uint32_t guest_pages_;
  bool has_nowait_ = true;
};

}  // namespace forkd::snapshot
