#include "guest-init/runtime/own_leftovers.h"

#include <alloca.h>
#include <sys/mman.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "base/units.h"

namespace forkd::guest {
namespace {

// Down to the lowest page that was ever used. Wiping more would give each fork of the agent more pages to map.
size_t used_bytes_below(uintptr_t address) {
  uintptr_t lowest = address;
  unsigned char resident = 0;
  for (uintptr_t page = address / page_bytes * page_bytes;; page -= page_bytes) {
    // It fails at the gap that the kernel keeps below a stack.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (::mincore(reinterpret_cast<void*>(page), page_bytes, &resident) < 0) break;
    if ((resident & 1) != 0) lowest = page;
  }
  return address - lowest;
}

// XRSTOR gives each named component its initial state, if the area's header does not list it.
[[gnu::noinline]] void wipe_vector_registers() {
  if (!__builtin_cpu_supports("avx")) return;
  constexpr uint32_t sse_avx_and_avx512 = 0xe6;
  constexpr size_t mxcsr_index = 6;
  alignas(64) std::array<uint32_t, page_bytes / sizeof(uint32_t)> area{};
  area[mxcsr_index] = __builtin_ia32_stmxcsr();
  asm volatile("xrstor %0"
               :
               : "m"(area), "a"(sse_avx_and_avx512), "d"(0)
               : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
                 "xmm12", "xmm13", "xmm14", "xmm15");
}

[[gnu::noinline]] void wipe_stack() {
  const size_t bytes = used_bytes_below(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)));
  ::explicit_bzero(alloca(bytes), bytes);
}

}  // namespace

void wipe_stack_and_registers() {
  wipe_stack();
  wipe_vector_registers();
}

}  // namespace forkd::guest
