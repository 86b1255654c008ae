#include "vmm/devices/virtio_mmio.h"

#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>

#include <algorithm>
#include <utility>

namespace forkd::vmm {
namespace {

uint64_t with_half(uint64_t whole, bool high, uint32_t half) {
  return high ? (whole & UINT32_MAX) | uint64_t{half} << 32 : (whole & ~uint64_t{UINT32_MAX}) | half;
}

}  // namespace

VirtioMmio::VirtioMmio(Wiring wiring, uint32_t device_id, uint64_t features, size_t queues)
    : wiring_(std::move(wiring)),
      device_id_(device_id),
      features_(features | uint64_t{1} << VIRTIO_F_VERSION_1),
      queues_(queues) {
  reset_registers();
}

void VirtioMmio::reset_registers() {
  registers_.Clear();
  ++queue_generation_;
  for (auto& queue : queues_) {
    queue.reset();
    registers_.add_queues();
  }
}

void VirtioMmio::access(Access access, uint64_t offset, std::span<std::byte> data) {
  uint32_t value = 0;
  if (access == Access::write) {
    if (data.size() != sizeof value) return;
    std::memcpy(&value, data.data(), sizeof value);
    write_register(offset, value);
    return;
  }
  std::ranges::fill(data, std::byte{0});
  if (offset >= VIRTIO_MMIO_CONFIG) {
    const std::string space = configuration();
    space.copy(reinterpret_cast<char*>(data.data()), data.size(), std::min(offset - VIRTIO_MMIO_CONFIG, space.size()));
  } else if (data.size() == sizeof value) {
    value = read_register(offset);
    std::memcpy(data.data(), &value, sizeof value);
  }
}

uint32_t VirtioMmio::read_register(uint64_t offset) const {
  constexpr uint32_t magic = 0x74726976, modern_version = 2;  // "virt"
  const uint32_t selected = registers_.selected_queue();
  switch (offset) {
    case VIRTIO_MMIO_MAGIC_VALUE:
      return magic;
    case VIRTIO_MMIO_VERSION:
      return modern_version;
    case VIRTIO_MMIO_DEVICE_ID:
      return device_id_;
    case VIRTIO_MMIO_DEVICE_FEATURES:
      return registers_.device_features_page() < 2 ? features_ >> (32 * registers_.device_features_page()) : 0;
    case VIRTIO_MMIO_QUEUE_NUM_MAX:
      return selected < queues_.size() ? Virtqueue::max_size : 0;
    case VIRTIO_MMIO_QUEUE_READY:
      return selected < queues_.size() && queues_[selected] ? 1 : 0;
    case VIRTIO_MMIO_INTERRUPT_STATUS:
      return registers_.interrupt_status();
    case VIRTIO_MMIO_STATUS:
      return registers_.status();
    case VIRTIO_MMIO_CONFIG_GENERATION:
      return configuration_generation();
    case VIRTIO_MMIO_SHM_LEN_LOW:
    case VIRTIO_MMIO_SHM_LEN_HIGH:
      return UINT32_MAX;  // There is no shared memory region.
    default:
      return 0;
  }
}

void VirtioMmio::write_register(uint64_t offset, uint32_t value) {
  switch (offset) {
    case VIRTIO_MMIO_DEVICE_FEATURES_SEL:
      return registers_.set_device_features_page(value);
    case VIRTIO_MMIO_DRIVER_FEATURES_SEL:
      return registers_.set_driver_features_page(value);
    case VIRTIO_MMIO_DRIVER_FEATURES:
      if (const uint32_t page = registers_.driver_features_page(); page < 2) {
        registers_.set_driver_features(with_half(registers_.driver_features(), page == 1, value));
      }
      return;
    case VIRTIO_MMIO_QUEUE_SEL:
      return registers_.set_selected_queue(value);
    case VIRTIO_MMIO_QUEUE_NOTIFY:
      if (queue(value) != nullptr) notify(value);
      return;
    case VIRTIO_MMIO_INTERRUPT_ACK:
      return registers_.set_interrupt_status(registers_.interrupt_status() & ~value);
    case VIRTIO_MMIO_STATUS:
      return write_status(value);
    default:
      return write_queue_register(offset, value);
  }
}

void VirtioMmio::write_queue_register(uint64_t offset, uint32_t value) {
  const uint32_t selected = registers_.selected_queue();
  if (selected >= queues_.size()) return;
  proto::VirtqueueState& setup = *registers_.mutable_queues(static_cast<int>(selected));
  if (offset == VIRTIO_MMIO_QUEUE_READY && value == 0 && setup.ready()) {
    setup.set_ready(false);
    ++queue_generation_;
    queues_[selected].reset();
  }
  if (setup.ready()) return;
  switch (offset) {
    case VIRTIO_MMIO_QUEUE_NUM:
      return setup.set_size(value);
    case VIRTIO_MMIO_QUEUE_DESC_LOW:
    case VIRTIO_MMIO_QUEUE_DESC_HIGH:
      return setup.set_descriptors(with_half(setup.descriptors(), offset == VIRTIO_MMIO_QUEUE_DESC_HIGH, value));
    case VIRTIO_MMIO_QUEUE_AVAIL_LOW:
    case VIRTIO_MMIO_QUEUE_AVAIL_HIGH:
      return setup.set_available(with_half(setup.available(), offset == VIRTIO_MMIO_QUEUE_AVAIL_HIGH, value));
    case VIRTIO_MMIO_QUEUE_USED_LOW:
    case VIRTIO_MMIO_QUEUE_USED_HIGH:
      return setup.set_used(with_half(setup.used(), offset == VIRTIO_MMIO_QUEUE_USED_HIGH, value));
    case VIRTIO_MMIO_QUEUE_READY:
      setup.set_ready(value != 0);
      if (setup.ready()) queues_[selected].emplace(wiring_.memory, setup);
      return;
    default:
      return;
  }
}

void VirtioMmio::write_status(uint32_t value) {
  if (value == 0) {
    reset_registers();
    reset_device();
    return;
  }
  // Section 3.1.1: the driver learns of features that we cannot serve by reading this bit back.
  const uint64_t chosen = registers_.driver_features();
  const bool acceptable = (chosen & ~features_) == 0 && (chosen >> VIRTIO_F_VERSION_1 & 1) != 0;
  registers_.set_status(acceptable ? value : value & ~VIRTIO_CONFIG_S_FEATURES_OK);
}

Virtqueue* VirtioMmio::queue(uint32_t index) {
  constexpr uint32_t live = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
  if ((registers_.status() & live) != live || index >= queues_.size()) return nullptr;
  auto& chosen = queues_[index];
  return chosen ? &*chosen : nullptr;
}

void VirtioMmio::announce_used() {
  bool wanted = false;
  for (auto& queue : queues_) wanted |= queue && queue->take_interrupt();
  if (!wanted) return;
  registers_.set_interrupt_status(registers_.interrupt_status() | VIRTIO_MMIO_INT_VRING);
  wiring_.interrupt();
}

void VirtioMmio::announce_configuration() {
  if ((registers_.status() & VIRTIO_CONFIG_S_DRIVER_OK) == 0) return;
  registers_.set_interrupt_status(registers_.interrupt_status() | VIRTIO_MMIO_INT_CONFIG);
  wiring_.interrupt();
}

void VirtioMmio::serve_queue(uint32_t index, const std::function<uint32_t(Chain&)>& serve) {
  Virtqueue* requests = queue(index);
  for (uint32_t count = 0; requests != nullptr && count < Virtqueue::max_size; ++count) {
    auto chain = requests->pop();
    if (!chain) break;
    requests->push(*chain, serve(*chain));
  }
  announce_used();
}

proto::VirtioState VirtioMmio::save() const {
  proto::VirtioState state = registers_;
  int index = 0;
  for (const auto& queue : queues_) {
    if (queue) queue->save(*state.mutable_queues(index));
    ++index;
  }
  return state;
}

void VirtioMmio::restore(const proto::VirtioState& state) {
  if (std::cmp_not_equal(state.queues_size(), queues_.size())) {
    fail(ErrorCode::damaged, "the saved virtio device ", device_id_, " has the wrong number of queues");
  }
  // Only the registers are kept. Copying the whole message, with a vsock's part of it, would add to the cost of each
  // fork.
  registers_.set_status(state.status());
  registers_.set_device_features_page(state.device_features_page());
  registers_.set_driver_features_page(state.driver_features_page());
  registers_.set_driver_features(state.driver_features());
  registers_.set_selected_queue(state.selected_queue());
  registers_.set_interrupt_status(state.interrupt_status());
  for (int index = 0; index < state.queues_size(); ++index) {
    const proto::VirtqueueState& saved = state.queues(index);
    proto::VirtqueueState& setup = *registers_.mutable_queues(index);
    setup.set_size(saved.size());
    setup.set_ready(saved.ready());
    setup.set_descriptors(saved.descriptors());
    setup.set_available(saved.available());
    setup.set_used(saved.used());
    queues_[index].reset();
    try {
      if (saved.ready()) queues_[index].emplace(wiring_.memory, saved);
    } catch (const Error&) {
      // The same checks passed when the driver made the queue ready, so the guest is not to blame.
      fail(ErrorCode::damaged, "the saved virtio device ", device_id_, " has a queue of impossible size or place");
    }
  }
}

}  // namespace forkd::vmm
