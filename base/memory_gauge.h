#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/fd.h"

namespace forkd {

struct MemoryLevel {
  uint64_t total_bytes = 0;
  uint64_t available_bytes = 0;
};

// The host's memory, or less under the limits of some cgroups. It keeps its files open, and so works in the jail.
class MemoryGauge {
 public:
  // Takes folders of either version of cgroups. One that has no limit now may get one later.
  explicit MemoryGauge(const std::vector<std::string>& groups);

  MemoryLevel read() const;

 private:
  struct Group {
    std::vector<Fd> limits;
    Fd usage;
    Fd counters;
    bool version_1 = false;
  };

  Fd meminfo_;
  std::vector<Group> groups_;
};

}  // namespace forkd
