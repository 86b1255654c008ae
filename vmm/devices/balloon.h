#pragma once

#include "vmm/devices/virtio_mmio.h"

namespace forkd::vmm {

// A balloon that never inflates, and is there for free page reporting (virtio 1.2, section 5.5.6.7).
class Balloon final : public VirtioMmio {
 public:
  explicit Balloon(Wiring wiring);

 private:
  void notify(uint32_t queue) override;
};

}  // namespace forkd::vmm
