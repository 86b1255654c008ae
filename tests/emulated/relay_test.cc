#include "emulated-host/relay.h"

#include <sys/socket.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <future>
#include <thread>

#include "base/random.h"
#include "base/unix_socket.h"
#include "tests/emulated/streams.h"
#include "tests/support/temp_dir.h"

namespace forkd::emulated {
namespace {

using namespace std::chrono_literals;
using test::hangs_up;
using test::receive_rest;
using test::receive_text;
using test::send_text;

// Two relays on threads of their own, between a socket for clients and a socket for the server.
class RelayedSocket {
 public:
  explicit RelayedSocket(std::optional<Relay::Clock::duration> abandon_after = std::nullopt) {
    std::signal(SIGPIPE, SIG_IGN);
    auto [outer_link, inner_link] = make_stream_pair();
    inner_ = std::jthread(
        [this, abandon_after](Fd link) {
          Relay relay(std::move(link),
                      {.connect = [this] { return connect_unix(folder_ / "server"); }, .abandon_after = abandon_after});
          while (relay.link_open()) relay.step();
        },
        std::move(inner_link));
    outer_ = std::jthread(&RelayedSocket::run_outer, this, std::move(outer_link));
  }

  Fd connect_client() { return connect_unix(folder_ / "clients"); }
  // The client's end and the server's.
  std::pair<Fd, Fd> connect() {
    Fd client = connect_client();
    return {std::move(client), Fd(check(::accept4(server_->fd(), nullptr, nullptr, SOCK_CLOEXEC), "accept"))};
  }
  void stop_server() { server_.reset(); }
  // Returns the number of channels that the outer relay still had.
  size_t cut_link() {
    stop_.write_end.reset();
    outer_.join();
    return channels_left_;
  }
  ~RelayedSocket() { stop_.write_end.reset(); }

 private:
  void run_outer(Fd link) {
    Relay relay(std::move(link), {});
    std::array watched{pollfd{clients_.fd(), POLLIN}, pollfd{stop_.read_end.get(), POLLIN}};
    while (watched[1].revents == 0) {
      relay.step(watched);
      if (watched[0].revents != 0) relay.open(Fd(::accept4(clients_.fd(), nullptr, nullptr, SOCK_CLOEXEC)));
    }
    channels_left_ = relay.channel_count();
  }

  test::TempDir folder_;
  UnixListener clients_{folder_ / "clients"};
  std::optional<UnixListener> server_{folder_ / "server"};
  Pipe stop_ = make_pipe();
  size_t channels_left_ = 0;
  std::jthread inner_;
  std::jthread outer_;
};

// Writes until the stream takes no more for a while, or has taken far more than any buffer should hold.
size_t fill(const Fd& socket) {
  const std::string block(16 * kib, 'x');
  size_t total = 0;
  pollfd state{.fd = socket.get(), .events = POLLOUT};
  while (total < 64 * mib && ::poll(&state, 1, 200) == 1) {
    total += static_cast<size_t>(check(::send(socket.get(), block.data(), block.size(), MSG_DONTWAIT), "send"));
  }
  return total;
}

TEST_CASE("many connections at once each get their own bytes back") {
  RelayedSocket relayed;
  std::vector<std::future<bool>> outcomes;
  for (int i = 0; i < 40; ++i) {
    auto [client, server] = relayed.connect();
    const auto converse = [](const Fd& near, Fd far) {
      const std::jthread echo([](Fd socket) { send_text(socket, receive_rest(socket)); }, std::move(far));
      const std::string sent = random_bytes(3 * Relay::window_bytes + 1);
      send_text(near, sent);
      ::shutdown(near.get(), SHUT_WR);
      return receive_rest(near) == sent;
    };
    outcomes.push_back(std::async(std::launch::async, converse, std::move(client), std::move(server)));
  }
  for (auto& outcome : outcomes) CHECK(outcome.get());
  CHECK(relayed.cut_link() == 0);
}

TEST_CASE("a server that has finished sending can still receive") {
  RelayedSocket relayed;
  const auto [client, server] = relayed.connect();
  send_text(server, "all");
  ::shutdown(server.get(), SHUT_WR);
  CHECK(receive_rest(client) == "all");
  send_text(client, "more");
  CHECK(receive_text(server, 4) == "more");
}

TEST_CASE("a stalled reader holds up only its own writer, and loses nothing") {
  RelayedSocket relayed;
  auto [client, server] = relayed.connect();
  const bool upload = GENERATE(true, false);
  Fd& writer = upload ? client : server;
  const size_t written = fill(writer);
  CHECK(written < 8 * Relay::window_bytes);

  const auto [other_client, other_server] = relayed.connect();
  send_text(other_client, "ping");
  CHECK(receive_text(other_server, 4) == "ping");
  send_text(other_server, "pong");
  CHECK(receive_text(other_client, 4) == "pong");

  writer.reset();
  CHECK(receive_rest(upload ? server : client).size() == written);
}

TEST_CASE("a vanished client's connection is closed at the server, after its last bytes") {
  RelayedSocket relayed;
  auto [client, server] = relayed.connect();
  send_text(client, "last");
  const auto vanish = [&] {
    client.reset();
    CHECK(hangs_up(server));
    CHECK(receive_text(server, 4) == "last");
  };
  SECTION("when it had half closed before") {
    ::shutdown(client.get(), SHUT_WR);
    vanish();
  }
  SECTION("when it had stopped reading") {
    fill(server);
    vanish();
  }
}

TEST_CASE("a vanished client's connection is closed even if the server is not reading it") {
  RelayedSocket relayed(50ms);
  auto [client, server] = relayed.connect();
  fill(client);
  client.reset();
  CHECK(hangs_up(server));
}

TEST_CASE("a client is hung up on when nothing listens inside") {
  RelayedSocket relayed;
  relayed.stop_server();
  CHECK(hangs_up(relayed.connect_client()));
}

TEST_CASE("what arrived before the link was lost is still delivered") {
  auto [near, far] = make_stream_pair();
  Relay relay(std::move(near), {});
  Pipe output = make_pipe();
  relay.attach_sink(1, std::move(output.write_end));
  {
    Link link(std::move(far));
    link.send({MessageType::data, 1, 0, "last words"});
    link.flush();
  }
  relay.finish(0s);
  CHECK_FALSE(relay.link_open());
  CHECK(receive_rest(output.read_end) == "last words");
}

TEST_CASE("a relay rejects a peer that breaks the protocol") {
  auto [near, far] = make_stream_pair();
  Relay relay(std::move(near), {});
  Pipe unread = make_pipe();
  relay.attach_sink(1, std::move(unread.write_end));
  Link link(std::move(far));

  const auto check_refused = [&] {
    const auto exchange = [&] {
      while (link.unsent_bytes() > 0) {
        link.flush();
        relay.step();
      }
    };
    CHECK_THROWS_AS(exchange(), Error);
  };
  SECTION("by exceeding its window") {
    link.send({MessageType::data, 1, 0, std::string(Relay::window_bytes + 1, 'x')});
    check_refused();
  }
  SECTION("by inventing credit") {
    link.send({MessageType::credit, 1, 1});
    check_refused();
  }
  SECTION("by opening a connection outwards") {
    link.send({MessageType::open, 7});
    check_refused();
  }
  SECTION("by sending an unknown message") {
    link.send({static_cast<MessageType>(99), 1});
    check_refused();
  }
}

}  // namespace
}  // namespace forkd::emulated
