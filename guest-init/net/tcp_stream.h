#pragma once

#include <string>

#include "guest-init/runtime/stream.h"

namespace forkd::guest {

// Carries one TCP connection between a socket of the guest and the host, as proto/network.proto describes.
class TcpStream final : public Stream {
 public:
  // Makes an outgoing connection, for a socket that the agent has accepted.
  TcpStream(EventLoop& loop, StreamTable& table, uint64_t number, Fd socket, const proto::Dial& dial);
  // Makes an incoming connection, to a port of the guest.
  TcpStream(EventLoop& loop, StreamTable& table, uint64_t number, const proto::ConnectPort& request);

 private:
  TcpStream(EventLoop& loop, StreamTable& table, uint64_t number);

  void on_message(const proto::HostMessage& message) override;
  void on_credit() override { advance(); }
  void on_abort() override;
  void on_forgotten() override { on_abort(); }

  void use_socket(Fd socket);
  void connect_to_loopback(int family);
  void finish_connecting();
  size_t sendable_bytes() const;
  void read_socket();
  void write_socket();
  void advance();

  Fd socket_;
  Fd socket_for_writing_;  // epoll takes a descriptor only once.
  Watch readable_;
  Watch writable_;
  uint16_t port_ = 0;  // Only an incoming connection uses this and `family_`.
  int family_ = 0;
  bool established_ = false;
  bool socket_ended_ = false;
  bool host_ended_ = false;
  std::string unwritten_;
  size_t uncredited_bytes_ = 0;  // Written, but the host has had no credit for them.
};

// Closing the socket will then reset its connection.
void reset_on_close(int socket);

}  // namespace forkd::guest
