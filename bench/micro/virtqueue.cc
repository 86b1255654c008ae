// What a VMM does for each request of a guest.
#define VIRTIO_RING_NO_LEGACY
#include "vmm/devices/virtqueue.h"

#include <benchmark/benchmark.h>
#include <linux/virtio_ring.h>

#include "base/units.h"

namespace forkd::bench {
namespace {

// The argument is the number of descriptors in the request.
void pop_and_push_chain(benchmark::State& state) {
  constexpr uint64_t available_ring = 1 * page_bytes, used_ring = 2 * page_bytes, buffer = 3 * page_bytes;
  std::vector<std::byte> pages(4 * page_bytes);
  const vmm::GuestMemory memory(pages);
  const auto length = static_cast<uint16_t>(state.range(0));
  for (uint16_t next = 1; next <= length; ++next) {
    const uint16_t flags = next < length ? VRING_DESC_F_NEXT : 0;
    memory.write(vmm::GuestAddress{(next - 1) * sizeof(vring_desc)}, vring_desc{buffer, page_bytes, flags, next});
  }
  proto::VirtqueueState setup;
  setup.set_size(vmm::Virtqueue::max_size);
  setup.set_available(available_ring);
  setup.set_used(used_ring);
  vmm::Virtqueue queue(memory, setup);

  // Every entry of the ring names the chain at descriptor 0.
  for (uint16_t offered = 1; state.KeepRunning(); ++offered) {
    memory.write(vmm::GuestAddress{available_ring + offsetof(vring_avail, idx)}, offered);
    if (const auto chain = queue.pop()) {
      queue.push(*chain, 0);
    } else {
      state.SkipWithError("the queue is empty");
    }
  }
}
BENCHMARK(pop_and_push_chain)->Arg(2)->Arg(64);

}  // namespace
}  // namespace forkd::bench
