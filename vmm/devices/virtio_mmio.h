#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "vmm/bus.h"
#include "vmm/devices/virtqueue.h"

namespace forkd::vmm {

// A virtio device behind memory-mapped registers (virtio 1.2, section 4.2). Subclasses serve the queues.
class VirtioMmio {
 public:
  struct Wiring {
    const GuestMemory& memory;
    std::function<void()> interrupt;
  };

  VirtioMmio(const VirtioMmio&) = delete;
  VirtioMmio& operator=(const VirtioMmio&) = delete;
  virtual ~VirtioMmio() = default;

  void access(Access access, uint64_t offset, std::span<std::byte> data);

  virtual proto::VirtioState save() const;
  virtual void restore(const proto::VirtioState& state);

 protected:
  VirtioMmio(Wiring wiring, uint32_t device_id, uint64_t features, size_t queues);

  // The driver has offered buffers.
  virtual void notify(uint32_t queue) = 0;
  // The bytes of the device's configuration space, which the driver cannot change.
  virtual std::string configuration() const { return {}; }
  virtual uint32_t configuration_generation() const { return 0; }
  virtual void reset_device() {}

  // Null until the driver has made both the queue and the device ready.
  Virtqueue* queue(uint32_t index);
  // Changes whenever the driver takes a queue down, which voids the requests that came from it.
  uint64_t queue_generation() const { return queue_generation_; }
  // Interrupts the guest if a queue has news for it.
  void announce_used();
  void announce_configuration();

  // Hands each waiting request to `serve`, which returns the bytes that it wrote. A driver that keeps offering more
  // from another vCPU does not hold this thread: each further request comes with a notification of its own.
  void serve_queue(uint32_t index, const std::function<uint32_t(Chain&)>& serve);

 private:
  uint32_t read_register(uint64_t offset) const;
  void write_register(uint64_t offset, uint32_t value);
  void write_queue_register(uint64_t offset, uint32_t value);
  void write_status(uint32_t value);
  void reset_registers();

  Wiring wiring_;
  uint32_t device_id_;
  uint64_t features_;
  proto::VirtioState registers_;
  std::vector<std::optional<Virtqueue>> queues_;
  uint64_t queue_generation_ = 0;
};

}  // namespace forkd::vmm
