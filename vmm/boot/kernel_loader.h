#pragma once

#include <span>
#include <string_view>

#include "vmm/guest_memory.h"

namespace forkd::vmm {

struct BootImage {
  std::span<const std::byte> kernel;  // An ELF file or a bzImage.
  std::span<const std::byte> initramfs;
  std::string_view command_line;
};

// Fills memory as Linux's 64-bit boot protocol asks (Documentation/arch/x86/boot.rst), and returns the entry point.
GuestAddress load_kernel(const GuestMemory& memory, const BootImage& image);

}  // namespace forkd::vmm
