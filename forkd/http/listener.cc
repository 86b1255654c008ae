#include "forkd/http/listener.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <csignal>
#include <thread>

#include "base/async/loops.h"
#include "base/error.h"
#include "base/number.h"

namespace forkd::http {
namespace {

Task<Fd> next_client(asio::ip::tcp::acceptor& acceptor) {
  for (;;) {
    co_await acceptor.async_wait(asio::socket_base::wait_read, asio::use_awaitable);
    Fd client(::accept4(acceptor.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (client) co_return client;
    // The client stays in the socket's queue until a descriptor is free.
    if (errno != EAGAIN && errno != ECONNABORTED) co_await sleep_for(std::chrono::milliseconds(100));
  }
}

Task<> serve_counted(const Listener::ServeClient& serve, Fd client, std::atomic<size_t>& open_count) {
  const OnExit count_out([&open_count] { --open_count; });
  co_await serve(std::move(client));
}

// It never returns, so its arguments and its counts live for as long as its clients do.
Task<> accept_clients(asio::ip::tcp::acceptor acceptor, std::vector<Executor> loops, Listener::ServeClient serve) {
  set_nonblocking(acceptor.native_handle());
  std::vector<std::atomic<size_t>> open_counts(loops.size());
  for (;;) {
    Fd client = co_await next_client(acceptor);
    const auto fewest = std::min_element(open_counts.begin(), open_counts.end());
    ++*fewest;
    spawn(loops[fewest - open_counts.begin()], serve_counted(serve, std::move(client), *fewest));
  }
}

}  // namespace

asio::ip::tcp::endpoint parse_endpoint(const std::string& address, std::string_view purpose) {
  const size_t colon = address.rfind(':');
  std::string host = colon == std::string::npos ? "127.0.0.1" : address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host == "localhost") host = "127.0.0.1";
  boost::system::error_code malformed;
  const auto ip = asio::ip::make_address(host, malformed);
  const auto port = parse_number<uint16_t>(address.substr(colon + 1));
  if (malformed || !port) {
    fail(ErrorCode::invalid_argument, "the ", purpose, " address must be PORT or IP:PORT, not '", printable(address),
         "'");
  }
  return {ip, *port};
}

asio::ip::tcp::acceptor listen_on(const Executor& loop, const std::string& address, std::string_view purpose) {
  try {
    asio::ip::tcp::acceptor acceptor(loop, parse_endpoint(address, purpose));
    check(::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC), "keep ", address, " from other programs");
    return acceptor;
  } catch (const boost::system::system_error& error) {
    fail_errno(error.code().value(), cat("listen on ", address));
  }
}

std::vector<Executor> start_loops(const std::string& name, size_t count) {
  auto loops = std::make_unique<Loops>(count);
  std::vector<Executor> executors;
  for (size_t index = 0; index < count; ++index) {
    executors.push_back((*loops)[index]);
    // A loop opens its descriptors for its first timer or socket. That must not wait until the process has none left.
    const asio::steady_timer first_timer(executors.back());
    post_to(executors.back(), [own = cat(name, "-", index)] { ::pthread_setname_np(::pthread_self(), own.c_str()); });
  }
  // Threads inherit the mask of the thread that starts them.
  sigset_t all, earlier;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &earlier);
  const OnExit restore([&earlier] { ::pthread_sigmask(SIG_SETMASK, &earlier, nullptr); });
  std::thread([own_loops = std::move(loops)] {
    own_loops->run();
    // Only an exception stops them. A process that kept running would look healthy, and serve nobody.
    std::terminate();
  }).detach();
  return executors;
}

void Listener::start(ServeClient serve) && {
  const Executor home = loops_.front();
  spawn(home, accept_clients(std::move(acceptor_), std::move(loops_), std::move(serve)));
}

}  // namespace forkd::http
