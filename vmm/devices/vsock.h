#pragma once

#include <linux/virtio_vsock.h>

#include <chrono>
#include <deque>

#include "base/mapping.h"
#include "vmm/devices/virtio_mmio.h"

namespace forkd::vmm {

// The socket device (virtio 1.2, section 5.10), cut down to one SOCK_SEQPACKET connection: the agent's.
//
// It passes whole messages between that connection and a host socket. A message that is under way is part of the
// saved state, so the connection carries on in a clone, against a new host socket.
class Vsock final : public VirtioMmio {
 public:
  // Borrows the socket, and never blocks on it.
  Vsock(Wiring wiring, int host_socket);

  // Moves what can move, both ways. Call it when the host socket has input or room.
  void pump();

  // When the first message since forget_first_sent() went to the host, or zero.
  std::chrono::steady_clock::time_point first_sent() const { return first_sent_; }
  void forget_first_sent() { first_sent_ = {}; }

  proto::VirtioState save() const override;
  void restore(const proto::VirtioState& state) override;

 private:
  void notify(uint32_t /*queue*/) override { pump(); }
  std::string configuration() const override;
  void reset_device() override;

  void handle_packet(const virtio_vsock_hdr& header, Buffers& payload);
  void handle_data(const virtio_vsock_hdr& header, Buffers& payload);
  void note_credit(const virtio_vsock_hdr& header);
  bool forward_to_host();

  void give_to_guest(Virtqueue& receive);
  bool give_data(Virtqueue& receive);
  void give_packet(Virtqueue& receive, Chain& chain, virtio_vsock_hdr header, std::string_view payload);
  virtio_vsock_hdr connection_header(uint16_t operation) const;
  void disconnect();

  int host_socket_;
  Mapping host_buffer_;
  // The parts that change often are kept in the members below, and are empty here.
  proto::VsockState connection_;
  std::string_view to_guest_;  // In host_buffer_.
  std::deque<virtio_vsock_hdr> control_packets_;
  std::deque<uint32_t> unread_packets_;
  uint32_t unannounced_packets_ = 0;  // Not saved, since a restored guest gets a message at once.
  std::chrono::steady_clock::time_point first_sent_;
};

}  // namespace forkd::vmm
