#include "bench/probe/vsock.h"

#define VIRTIO_RING_NO_LEGACY
#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>
#include <linux/virtio_ring.h>
#include <linux/virtio_vsock.h>

#include <atomic>

#include "bench/probe/cpu.h"

namespace forkd::probe {
namespace {

constexpr uintptr_t device_registers = 0xd0000000;
constexpr uint32_t host_cid = 2, agent_port = 1;
constexpr uint32_t receive_queue = 0, transmit_queue = 1;

struct Packet {
  virtio_vsock_hdr header;
  std::array<char, 212> payload;
};

// A virtqueue of one entry, which always describes the same packet.
struct alignas(VRING_DESC_ALIGN_SIZE) Queue {
  vring_desc descriptor;
  struct {
    uint16_t flags;
    std::atomic<uint16_t> index;
    uint16_t entry;
    uint16_t event;
  } available;
  struct {
    uint16_t flags;
    std::atomic<uint16_t> index;
    vring_used_elem entry;
    uint16_t event;
  } used;
  Packet packet;

  void offer() { available.index.fetch_add(1); }
  bool returned() const { return used.index.load() == available.index.load(); }
};

constinit Queue incoming{};
constinit Queue outgoing{};
constinit std::array<char, 512> assembled{};
constinit uint32_t own_cid = 0;
constinit uint32_t consumed_bytes = 0;

volatile uint32_t& device(uintptr_t offset) {
  return *reinterpret_cast<volatile uint32_t*>(device_registers + offset);  // NOLINT(performance-no-int-to-ptr)
}

void set_up_queue(uint32_t number, Queue& queue, uint16_t descriptor_flags) {
  queue.descriptor = {reinterpret_cast<uintptr_t>(&queue.packet), sizeof queue.packet, descriptor_flags, 0};
  device(VIRTIO_MMIO_QUEUE_SEL) = number;
  device(VIRTIO_MMIO_QUEUE_NUM) = 1;
  device(VIRTIO_MMIO_QUEUE_DESC_LOW) = reinterpret_cast<uintptr_t>(&queue.descriptor);
  device(VIRTIO_MMIO_QUEUE_AVAIL_LOW) = reinterpret_cast<uintptr_t>(&queue.available);
  device(VIRTIO_MMIO_QUEUE_USED_LOW) = reinterpret_cast<uintptr_t>(&queue.used);
  device(VIRTIO_MMIO_QUEUE_READY) = 1;
}

// The device looks at both queues when either is notified, so this also announces the receive buffer.
void transmit(uint16_t operation, Bytes payload) {
  constexpr uint32_t buffer_bytes = 64 * 1024;
  while (!outgoing.returned()) __builtin_ia32_pause();
  outgoing.packet.header = {.src_cid = own_cid,
                            .dst_cid = host_cid,
                            .src_port = agent_port,
                            .dst_port = agent_port,
                            .len = static_cast<uint32_t>(payload.size()),
                            .type = VIRTIO_VSOCK_TYPE_SEQPACKET,
                            .op = operation,
                            .flags = VIRTIO_VSOCK_SEQ_EOM,
                            .buf_alloc = buffer_bytes,
                            .fwd_cnt = consumed_bytes};
  for (size_t i = 0; i < payload.size(); ++i) outgoing.packet.payload[i] = payload[i];
  outgoing.offer();
  device(VIRTIO_MMIO_QUEUE_NOTIFY) = transmit_queue;
}

const Packet& wait_for_packet() {
  while (!incoming.returned()) wait_for_interrupt();
  return incoming.packet;
}

}  // namespace

bool has_vsock_device() {
  constexpr uint32_t virtio_magic = 0x74726976;
  return device(VIRTIO_MMIO_MAGIC_VALUE) == virtio_magic;
}

void connect_to_host() {
  constexpr uint32_t known = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;
  device(VIRTIO_MMIO_STATUS) = known;
  device(VIRTIO_MMIO_DRIVER_FEATURES) = 1 << VIRTIO_VSOCK_F_SEQPACKET;
  device(VIRTIO_MMIO_DRIVER_FEATURES_SEL) = 1;
  device(VIRTIO_MMIO_DRIVER_FEATURES) = 1 << (VIRTIO_F_VERSION_1 - 32);
  device(VIRTIO_MMIO_STATUS) = known | VIRTIO_CONFIG_S_FEATURES_OK;
  own_cid = device(VIRTIO_MMIO_CONFIG);
  set_up_queue(receive_queue, incoming, VRING_DESC_F_WRITE);
  set_up_queue(transmit_queue, outgoing, 0);
  outgoing.available.flags = VRING_AVAIL_F_NO_INTERRUPT;
  device(VIRTIO_MMIO_STATUS) = known | VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

  incoming.offer();
  transmit(VIRTIO_VSOCK_OP_REQUEST, {});
  if (wait_for_packet().header.op != VIRTIO_VSOCK_OP_RESPONSE) crash();
  incoming.offer();
}

Bytes receive_message() {
  size_t size = 0;
  for (;;) {
    const Packet& packet = wait_for_packet();
    for (size_t i = 0; i < packet.header.len && size < assembled.size(); ++i) assembled[size++] = packet.payload[i];
    consumed_bytes += packet.header.len;
    const bool complete = packet.header.op == VIRTIO_VSOCK_OP_RW && (packet.header.flags & VIRTIO_VSOCK_SEQ_EOM) != 0;
    incoming.offer();
    if (complete) return {assembled.data(), size};
    acknowledge_message();
  }
}

void send_message(Bytes message) {
  transmit(VIRTIO_VSOCK_OP_RW, message);
}

void acknowledge_message() {
  transmit(VIRTIO_VSOCK_OP_CREDIT_UPDATE, {});
}

}  // namespace forkd::probe
