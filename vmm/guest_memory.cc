#include "vmm/guest_memory.h"

#include <algorithm>

#include "proto/guest_layout.h"

namespace forkd::vmm {

std::span<std::byte> GuestMemory::below_hole() const {
  return host_.first(std::min(host_.size(), layout::hole_start));
}

std::vector<GuestMemory::Region> GuestMemory::regions() const {
  std::vector<Region> all{{GuestAddress{0}, below_hole()}};
  if (!above_hole().empty()) all.push_back({GuestAddress{layout::hole_end}, above_hole()});
  return all;
}

GuestAddress GuestMemory::address_of(uint64_t offset) {
  return GuestAddress{offset < layout::hole_start ? offset : offset - layout::hole_start + layout::hole_end};
}

std::span<std::byte> GuestMemory::at(GuestAddress address, uint64_t length) const {
  const auto start = static_cast<uint64_t>(address);
  const bool high = start >= layout::hole_end;
  const auto region = high ? above_hole() : below_hole();
  const uint64_t offset = high ? start - layout::hole_end : start;
  if (offset > region.size() || length > region.size() - offset) {
    guest_fault(length, " bytes at address ", start, " are outside its memory");
  }
  return region.subspan(offset, length);
}

}  // namespace forkd::vmm
