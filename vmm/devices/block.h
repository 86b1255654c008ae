#pragma once

#include "vmm/devices/overlay_disk.h"
#include "vmm/devices/virtio_mmio.h"

namespace forkd::vmm {

// The block device (virtio 1.2, section 5.2), with blocks of 4 KiB.
//
// A request is taken and finished under the device's lock, but served outside it, so no vCPU waits for the disk.
class Block final : public VirtioMmio {
 public:
  struct Request {
    Chain chain;
    uint64_t disk_bytes;
    uint64_t queue_generation;
  };

  // `wake` is to bring some thread to call take().
  Block(Wiring wiring, std::function<void()> wake);

  void set_size(uint64_t bytes) { disk_bytes_ = bytes; }

  std::optional<Request> take();
  // Returns the bytes written to the guest.
  static uint32_t serve(Request& request, OverlayDisk& disk);
  void finish(const Request& request, uint32_t written);

 private:
  void notify(uint32_t /*queue*/) override { wake_(); }
  std::string configuration() const override;

  std::function<void()> wake_;
  uint64_t disk_bytes_ = 0;
};

}  // namespace forkd::vmm
