#include "guest-init/net/egress.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>

#include "base/error.h"
#include "guest-init/net/tcp_stream.h"

namespace forkd::guest {

Egress::Egress(EventLoop& loop, StreamTable& streams, EgressSockets sockets)
    : loop_(loop),
      streams_(streams),
      sockets_(std::move(sockets)),
      connections_watch_(loop, Watch::For::reading, [this] { accept_connection(); }),
      queries_watch_(loop, Watch::For::reading, [this] { answer_query(); }),
      addresses_watch_(loop, Watch::For::reading, sockets_.on_address_notice),
      accept_again_(loop, [this] { connections_watch_.start(sockets_.connections.get()); }) {
  if (!sockets_.connections) return;
  connections_watch_.start(sockets_.connections.get());
  queries_watch_.start(sockets_.queries.get());
  addresses_watch_.start(sockets_.address_notices.get());
}

void Egress::accept_connection() {
  Fd socket(::accept4(sockets_.connections.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket) {
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    // Without memory or a descriptor to spare, the listener stays readable, and trying again at once would spin.
    connections_watch_.stop();
    return accept_again_.start(std::chrono::milliseconds(100));
  }
  sockaddr_in wanted{};
  socklen_t size = sizeof wanted;
  check(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&wanted), &size), "find a connection's destination");
  const auto host = resolver_.host_at(ntohl(wanted.sin_addr.s_addr));
  if (!host) return reset_on_close(socket.get());
  proto::Dial dial;
  dial.set_host(*host);
  dial.set_port(ntohs(wanted.sin_port));
  streams_.add(std::make_unique<TcpStream>(loop_, streams_, next_stream_++, std::move(socket), dial));
}

void Egress::answer_query() {
  constexpr size_t max_query_bytes = 512;
  std::array<char, max_query_bytes> query{};
  sockaddr_in client{};
  socklen_t size = sizeof client;
  auto* const address = reinterpret_cast<sockaddr*>(&client);
  const ssize_t count = ::recvfrom(sockets_.queries.get(), query.data(), query.size(), 0, address, &size);
  if (count < 0) return;
  const std::string answer = resolver_.answer({query.data(), static_cast<size_t>(count)});
  // A failure to send is ignored, since the client then asks again.
  if (!answer.empty()) ::sendto(sockets_.queries.get(), answer.data(), answer.size(), 0, address, size);
}

}  // namespace forkd::guest
