#include "forkd/http/listener.h"

#include <fcntl.h>

#include <boost/asio/use_awaitable.hpp>
#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/number.h"

namespace forkd::http {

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

asio::ip::tcp::acceptor listen_on(asio::io_context& loop, const std::string& address, std::string_view purpose) {
  try {
    asio::ip::tcp::acceptor acceptor(loop, parse_endpoint(address, purpose));
    check(::fcntl(acceptor.native_handle(), F_SETFD, FD_CLOEXEC), "keep ", address, " from other programs");
    return acceptor;
  } catch (const boost::system::system_error& error) {
    fail_errno(error.code().value(), cat("listen on ", address));
  }
}

Task<Fd> next_client(asio::ip::tcp::acceptor& acceptor) {
  set_nonblocking(acceptor.native_handle());
  for (;;) {
    co_await acceptor.async_wait(asio::socket_base::wait_read, asio::use_awaitable);
    Fd client(::accept4(acceptor.native_handle(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (client) co_return client;
    // The client stays in the socket's queue until a descriptor is free.
    if (errno != EAGAIN && errno != ECONNABORTED) co_await sleep_for(std::chrono::milliseconds(100));
  }
}

void run_detached(std::unique_ptr<asio::io_context> loop) {
  sigset_t all, earlier;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &earlier);
  std::thread([own_loop = std::move(loop)] { own_loop->run(); }).detach();
  ::pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
}

}  // namespace forkd::http
