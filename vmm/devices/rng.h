#pragma once

#include "vmm/devices/virtio_mmio.h"

namespace forkd::vmm {

// The entropy device (virtio 1.2, section 5.4).
class Rng final : public VirtioMmio {
 public:
  explicit Rng(Wiring wiring);

 private:
  void notify(uint32_t queue) override;
};

}  // namespace forkd::vmm
