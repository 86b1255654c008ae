#include "vmm/devices/rng.h"

#include <linux/virtio_ids.h>

#include <algorithm>

#include "base/fd.h"
#include "base/random.h"
#include "base/units.h"

namespace forkd::vmm {

Rng::Rng(Wiring wiring) : VirtioMmio(std::move(wiring), VIRTIO_ID_RNG, 0, 1) {}

void Rng::notify(uint32_t queue) {
  serve_queue(queue, [](Chain& chain) {
    // The device may fill less than it is offered, which bounds the work for one request.
    const std::string entropy = random_bytes(std::min(chain.writable.remaining(), page_bytes));
    chain.writable.write(bytes_of(entropy));
    return entropy.size();
  });
}

}  // namespace forkd::vmm
