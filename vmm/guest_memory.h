#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace forkd::vmm {

enum class GuestAddress : uint64_t {};

// Stops this VM for something that its guest did.
template <typename... Parts>
[[noreturn]] void guest_fault(const Parts&... parts) {
  fail(ErrorCode::guest_failed, "the guest was stopped: ", parts...);
}

// The one way from a guest's physical address to its memory. The guest can change any byte at any time.
class GuestMemory {
 public:
  struct Region {
    GuestAddress start;
    std::span<std::byte> bytes;
  };

  // `host` need not be mapped yet.
  explicit GuestMemory(std::span<std::byte> host) : host_(host) {}

  // One below the hole, and one above it if the guest is large.
  std::vector<Region> regions() const;

  // Of the byte at this offset in the host's mapping, and in a snapshot. Neither has the hole.
  static GuestAddress address_of(uint64_t offset);

  // Throws unless the whole range is memory.
  std::span<std::byte> at(GuestAddress address, uint64_t length) const;

  void write_bytes(GuestAddress address, std::span<const std::byte> bytes) const {
    std::ranges::copy(bytes, at(address, bytes.size()).begin());
  }

  template <typename T>
  void write(GuestAddress address, const T& value) const {
    static_assert(std::is_trivially_copyable_v<T>);
    write_bytes(address, std::as_bytes(std::span(&value, 1)));
  }

 private:
  std::span<std::byte> below_hole() const;
  std::span<std::byte> above_hole() const { return host_.subspan(below_hole().size()); }

  std::span<std::byte> host_;
};

}  // namespace forkd::vmm
