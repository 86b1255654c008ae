#include "forkd/network/host_network.h"

#include <sys/socket.h>

#include <boost/asio/io_context.hpp>
#include <catch2/catch.hpp>

namespace forkd::network {
namespace {

Task<> exercise(HostNetwork& network, bool& finished) {
  const Listener listener = co_await network.listen(0);
  const Destination destination = Destination::parse("localhost", listener.port).value();
  const Address loopback = Address::parse("127.0.0.1").value();
  const std::vector<Address> addresses = co_await network.resolve(destination);
  CHECK(std::ranges::count(addresses, loopback) == 1);

  const Fd client = co_await network.connect(loopback, listener.port);
  const Fd server = co_await network.accept(listener);
  CHECK(server);

  const Executor executor = co_await asio::this_coro::executor;
  post_to(executor, [&] { ::shutdown(listener.handle.get(), SHUT_RDWR); });
  try {
    co_await network.accept(listener);
  } catch (const std::exception&) {
    finished = true;
  }
}

// The Linux tests take this path only where /dev/kvm runs Linux.
TEST_CASE("a host resolves, connects and accepts by itself, and closing a listener ends the wait for it") {
  asio::io_context loop(1);
  const Settings settings;
  HostNetwork network(settings, /*emulated=*/false);
  bool finished = false;
  spawn(loop.get_executor(), exercise(network, finished));
  loop.run();
  CHECK(finished);
}

}  // namespace
}  // namespace forkd::network
