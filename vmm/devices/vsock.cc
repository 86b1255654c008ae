#include "vmm/devices/vsock.h"

#include <linux/virtio_ids.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/packet_socket.h"
#include "proto/wire_limits.h"
#include "vmm/struct_bytes.h"

namespace forkd::vmm {
namespace {

enum VsockQueue : uint8_t { receive_queue, transmit_queue, event_queue, vsock_queues };

constexpr uint64_t host_cid = 2;
// Guests cannot reach each other, so all have the same address.
constexpr uint64_t guest_cid = 3;

constexpr uint32_t advertised_buffer_bytes = 256 * kib;
constexpr size_t max_control_packets = 64;
// Credit counts bytes, but Linux also drops a connection that has some 450 packets unread, however small.
constexpr size_t max_unread_packets = 256;
// A driver needs to hear of sent packets only to free them, which it also does on any other interrupt. One for each
// would cost it two exits and a switch to a kernel thread.
constexpr uint32_t max_unannounced_packets = 8;

}  // namespace

Vsock::Vsock(Wiring wiring, int host_socket)
    : VirtioMmio(std::move(wiring), VIRTIO_ID_VSOCK, 1 << VIRTIO_VSOCK_F_SEQPACKET, vsock_queues),
      host_socket_(host_socket),
      host_buffer_(max_agent_message_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS) {
  // The first message is on the fork path, and should not take a page fault.
  host_buffer_.bytes().front() = std::byte{0};
}

std::string Vsock::configuration() const {
  return struct_bytes(virtio_vsock_config{.guest_cid = guest_cid});
}

void Vsock::reset_device() {
  disconnect();
  control_packets_.clear();
}

void Vsock::disconnect() {
  connection_.Clear();
  to_guest_ = {};
  unread_packets_.clear();
}

void Vsock::pump() {
  Virtqueue* receive = queue(receive_queue);
  Virtqueue* transmit = queue(transmit_queue);
  if (receive == nullptr || transmit == nullptr) return;
  for (uint32_t count = 0; count < Virtqueue::max_size && forward_to_host(); ++count) {
    if (control_packets_.size() >= max_control_packets) give_to_guest(*receive);
    // Section 5.10.6.1: with no room left for replies, transmission waits for receive buffers.
    if (control_packets_.size() >= max_control_packets) break;
    auto chain = transmit->pop();
    if (!chain) break;
    handle_packet(chain->readable.read_value<virtio_vsock_hdr>(), chain->readable);
    transmit->push(*chain, 0);
    ++unannounced_packets_;
  }
  forward_to_host();
  give_to_guest(*receive);
  // A driver must never wait for a descriptor. Linux takes two for a packet, and 19 of its 256 at the most.
  const uint32_t most_unannounced = std::min(max_unannounced_packets, transmit->size() / 8);
  if (!receive->has_news() && unannounced_packets_ <= most_unannounced) return;
  unannounced_packets_ = 0;
  announce_used();
}

void Vsock::handle_packet(const virtio_vsock_hdr& header, Buffers& payload) {
  const bool for_agent_port = header.src_cid == guest_cid && header.dst_cid == host_cid &&
                              header.dst_port == agent_vsock_port && header.type == VIRTIO_VSOCK_TYPE_SEQPACKET;
  if (for_agent_port && !connection_.connected() && header.op == VIRTIO_VSOCK_OP_REQUEST) {
    connection_.set_connected(true);
    connection_.set_guest_port(header.src_port);
    note_credit(header);
    control_packets_.push_back(connection_header(VIRTIO_VSOCK_OP_RESPONSE));
    return;
  }
  if (for_agent_port && connection_.connected() && header.src_port == connection_.guest_port()) {
    note_credit(header);
    switch (header.op) {
      case VIRTIO_VSOCK_OP_RW:
        return handle_data(header, payload);
      case VIRTIO_VSOCK_OP_CREDIT_REQUEST:
        return control_packets_.push_back(connection_header(VIRTIO_VSOCK_OP_CREDIT_UPDATE));
      case VIRTIO_VSOCK_OP_CREDIT_UPDATE:
        return;
      default:
        disconnect();
    }
  }
  if (header.op == VIRTIO_VSOCK_OP_RST) return;
  control_packets_.push_back({.src_cid = header.dst_cid,
                              .dst_cid = guest_cid,
                              .src_port = header.dst_port,
                              .dst_port = header.src_port,
                              .type = header.type,
                              .op = VIRTIO_VSOCK_OP_RST});
}

void Vsock::handle_data(const virtio_vsock_hdr& header, Buffers& payload) {
  std::string& message = *connection_.mutable_from_guest();
  const size_t start = message.size();
  if (start + header.len > max_agent_message_bytes) guest_fault("its agent sent an overlong message");
  message.resize(start + header.len);
  payload.read(std::as_writable_bytes(std::span(message).subspan(start)));
  // An empty packet would look to the daemon like the end of the socket.
  connection_.set_from_guest_complete((header.flags & VIRTIO_VSOCK_SEQ_EOM) != 0 && !message.empty());

  // The bytes count as consumed at once. What holds the guest back is that pump() leaves its queue alone.
  connection_.set_received(connection_.received() + header.len);
  if (connection_.received() - connection_.announced() >= advertised_buffer_bytes / 4) {
    connection_.set_announced(connection_.received());
    control_packets_.push_back(connection_header(VIRTIO_VSOCK_OP_CREDIT_UPDATE));
  }
}

void Vsock::note_credit(const virtio_vsock_hdr& header) {
  connection_.set_guest_buffer_bytes(header.buf_alloc);
  connection_.set_guest_consumed(header.fwd_cnt);
  while (!unread_packets_.empty() && static_cast<int32_t>(header.fwd_cnt - unread_packets_.front()) >= 0) {
    unread_packets_.pop_front();
  }
}

bool Vsock::forward_to_host() {
  if (!connection_.from_guest_complete()) return true;
  if (first_sent_.time_since_epoch().count() == 0) first_sent_ = std::chrono::steady_clock::now();
  if (send_packet(host_socket_, connection_.from_guest(), Wait::no) == Transfer::would_block) return false;
  connection_.clear_from_guest();
  connection_.set_from_guest_complete(false);
  return true;
}

void Vsock::give_to_guest(Virtqueue& receive) {
  for (; !control_packets_.empty(); control_packets_.pop_front()) {
    auto chain = receive.pop();
    if (!chain) return;
    give_packet(receive, *chain, control_packets_.front(), {});
  }
  while (connection_.connected() && give_data(receive)) {
  }
}

bool Vsock::give_data(Virtqueue& receive) {
  if (to_guest_.empty()) {
    const auto buffer = host_buffer_.bytes();
    to_guest_ = receive_packet(host_socket_, {reinterpret_cast<char*>(buffer.data()), buffer.size()}, Wait::no).bytes;
  }
  const uint32_t in_flight = connection_.sent() - connection_.guest_consumed();
  if (to_guest_.empty() || in_flight >= connection_.guest_buffer_bytes()) return false;
  if (unread_packets_.size() >= max_unread_packets) return false;
  auto chain = receive.pop();
  if (!chain) return false;
  if (chain->writable.remaining() <= sizeof(virtio_vsock_hdr)) guest_fault("a vsock buffer has no room for data");

  const auto payload = to_guest_.substr(0, std::min<uint64_t>(connection_.guest_buffer_bytes() - in_flight,
                                                              chain->writable.remaining() - sizeof(virtio_vsock_hdr)));
  to_guest_.remove_prefix(payload.size());
  virtio_vsock_hdr header = connection_header(VIRTIO_VSOCK_OP_RW);
  header.flags = to_guest_.empty() ? VIRTIO_VSOCK_SEQ_EOM : 0;
  give_packet(receive, *chain, header, payload);
  connection_.set_sent(connection_.sent() + payload.size());
  unread_packets_.push_back(connection_.sent());
  return true;
}

void Vsock::give_packet(Virtqueue& receive, Chain& chain, virtio_vsock_hdr header, std::string_view payload) {
  header.len = payload.size();
  header.buf_alloc = advertised_buffer_bytes;
  header.fwd_cnt = connection_.received();
  chain.writable.write_value(header);
  chain.writable.write(bytes_of(payload));
  receive.push(chain, sizeof header + payload.size());
}

virtio_vsock_hdr Vsock::connection_header(uint16_t operation) const {
  return {.src_cid = host_cid,
          .dst_cid = guest_cid,
          .src_port = agent_vsock_port,
          .dst_port = connection_.guest_port(),
          .type = VIRTIO_VSOCK_TYPE_SEQPACKET,
          .op = operation};
}

proto::VirtioState Vsock::save() const {
  proto::VirtioState state = VirtioMmio::save();
  proto::VsockState& saved = *state.mutable_vsock() = connection_;
  saved.set_to_guest(std::string(to_guest_));
  for (const auto& header : control_packets_) saved.add_control_packets(struct_bytes(header));
  saved.mutable_unread_packets()->Assign(unread_packets_.begin(), unread_packets_.end());
  return state;
}

void Vsock::restore(const proto::VirtioState& state) {
  VirtioMmio::restore(state);
  const proto::VsockState& saved = state.vsock();
  if (std::max(saved.to_guest().size(), saved.from_guest().size()) > max_agent_message_bytes) {
    fail(ErrorCode::damaged, "the saved vsock device holds an overlong message");
  }
  if (std::cmp_greater(saved.control_packets_size(), max_control_packets) ||
      std::cmp_greater(saved.unread_packets_size(), max_unread_packets) ||
      (saved.from_guest_complete() && saved.from_guest().empty())) {
    fail(ErrorCode::damaged, "the saved vsock device is in a state that it cannot reach");
  }
  std::ranges::copy(bytes_of(saved.to_guest()), host_buffer_.bytes().begin());
  to_guest_ = text_of(host_buffer_.bytes().first(saved.to_guest().size()));
  control_packets_.clear();
  for (const auto& header : saved.control_packets()) {
    control_packets_.push_back(struct_from<virtio_vsock_hdr>(header, "vsock packet"));
  }
  unread_packets_.assign(saved.unread_packets().begin(), saved.unread_packets().end());

  connection_ = saved;
  connection_.clear_to_guest();
  connection_.clear_control_packets();
  connection_.clear_unread_packets();
}

}  // namespace forkd::vmm
