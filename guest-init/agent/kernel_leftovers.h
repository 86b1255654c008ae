#pragma once

#include "guest-init/runtime/machine.h"

namespace forkd::guest {

// The guest's real leftovers. All of this counts on init_on_alloc, by which the kernel zeroes what it hands out.
class KernelLeftovers final : public Leftovers {
 public:
  void wipe() override;
  std::string list_unused_pages(const std::vector<std::span<std::byte>>& unwanted) override;
};

}  // namespace forkd::guest
