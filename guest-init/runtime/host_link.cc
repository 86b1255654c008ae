#include "guest-init/runtime/host_link.h"

#include <cstring>

#include "base/error.h"
#include "base/packet_socket.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"

namespace forkd::guest {

// The buffer is left unwritten, so that it takes only the pages that messages reach.
HostLink::HostLink(Fd socket)
    : socket_(std::move(socket)), incoming_(std::make_unique_for_overwrite<char[]>(max_agent_message_bytes)) {}

bool HostLink::receive(proto::HostMessage& message) {
  const Packet packet = receive_packet(socket_.get(), {incoming_.get(), max_agent_message_bytes}, Wait::no);
  if (packet.outcome == Transfer::closed) closed_ = true;
  if (packet.outcome != Transfer::done) return false;
  const bool parsed = message.ParseFromArray(packet.bytes.data(), static_cast<int>(packet.bytes.size()));
  // Both buffers end up in snapshots, so each message is wiped from them after use.
  ::explicit_bzero(incoming_.get(), packet.bytes.size());
  if (!parsed) fail(ErrorCode::invalid_argument, "dropped a malformed message from the host");
  return true;
}

void HostLink::send(uint64_t stream, proto::GuestMessage& message) {
  message.set_stream(stream);
  message.SerializeToString(&outgoing_);
  // This has to wait. When vsock runs out of credit, a send that may not wait leaves the start of the packet on the
  // wire and reports EAGAIN, with no way to learn how much went. The wait depends on no command's reader: the host
  // takes each message as it comes, and each stream's window bounds what it has to hold.
  if (send_packet(socket_.get(), outgoing_, Wait::yes) == Transfer::closed) closed_ = true;
  ::explicit_bzero(outgoing_.data(), outgoing_.size());
}

void HostLink::send_done(uint64_t stream) {
  proto::GuestMessage message;
  message.set_last(true);
  message.mutable_done();
  send(stream, message);
}

void HostLink::send_error(uint64_t stream, const std::exception& exception) {
  proto::GuestMessage message;
  message.set_last(true);
  *message.mutable_error() = to_proto(exception);
  send(stream, message);
}

}  // namespace forkd::guest
