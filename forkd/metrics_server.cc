#include "forkd/metrics_server.h"

#include <spdlog/spdlog.h>

#include <charconv>
#include <csignal>
#include <thread>

#include "client/client.h"
#include "pool/async.h"

// clang-format off
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
// clang-format on

namespace forkd::daemon {
namespace {

namespace http = boost::beast::http;
using asio::ip::tcp;

constexpr size_t max_scrapers = 16;
constexpr auto scrape_limit = std::chrono::seconds(5);

tcp::endpoint parse_endpoint(const std::string& address) {
  const size_t colon = address.rfind(':');
  std::string host = colon == std::string::npos ? "127.0.0.1" : address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host == "localhost") host = "127.0.0.1";
  boost::system::error_code malformed;
  const auto ip = asio::ip::make_address(host, malformed);
  uint16_t port = 0;
  const char* end = address.data() + address.size();
  const auto parsed = std::from_chars(address.data() + (colon + 1), end, port);
  if (malformed || parsed.ec != std::errc() || parsed.ptr != end) {
    fail(ErrorCode::invalid_argument, "the metrics address must be PORT or IP:PORT, not '", printable(address), "'");
  }
  return {ip, port};
}

http::response<http::string_body> respond(const http::request<http::empty_body>& request,
                                          const std::string& socket_path) {
  http::response<http::string_body> response(http::status::not_found, request.version(), "Only /metrics is here.\n");
  response.set(http::field::content_type, "text/plain; version=0.0.4; charset=utf-8");
  if (request.method() != http::verb::get) {
    response.result(http::status::method_not_allowed);
    response.set(http::field::allow, "GET");
  } else if (request.target().substr(0, request.target().find('?')) == "/metrics") {
    try {
      response.body() = client::Client(socket_path).metrics();
      response.result(http::status::ok);
    } catch (const Error& error) {
      response.body() = cat(error.what(), "\n");
      response.result(http::status::service_unavailable);
    }
  }
  response.keep_alive(false);
  response.prepare_payload();
  return response;
}

Task<> serve_scrapes(tcp::acceptor& acceptor, std::string socket_path) {
  for (;;) {
    try {
      boost::beast::tcp_stream stream(co_await acceptor.async_accept(asio::use_awaitable));
      stream.expires_after(scrape_limit);
      boost::beast::flat_buffer buffer;
      http::request<http::empty_body> request;
      co_await http::async_read(stream, buffer, request, asio::use_awaitable);
      const auto response = respond(request, socket_path);
      co_await http::async_write(stream, response, asio::use_awaitable);
      continue;
    } catch (const std::exception& error) {
      spdlog::debug("a scrape failed: {}", error.what());
    }
    // It may have been for want of descriptors.
    co_await sleep_for(std::chrono::milliseconds(100));
  }
}

}  // namespace

void start_metrics_server(const std::string& address, const std::string& socket_path) {
  auto loop = std::make_unique<asio::io_context>(1);
  std::unique_ptr<tcp::acceptor> acceptor;
  try {
    acceptor = std::make_unique<tcp::acceptor>(*loop, parse_endpoint(address));
  } catch (const boost::system::system_error& error) {
    fail_errno(error.code().value(), cat("listen on ", address));
  }
  check(::fcntl(acceptor->native_handle(), F_SETFD, FD_CLOEXEC), "keep ", address, " from other programs");
  for (size_t count = 0; count < max_scrapers; ++count)
    spawn(loop->get_executor(), serve_scrapes(*acceptor, socket_path));
  const tcp::endpoint bound = acceptor->local_endpoint();
  spdlog::info("metrics are at /metrics on {}, port {}", bound.address().to_string(), bound.port());

  sigset_t all, earlier;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &earlier);
  std::thread([own_loop = std::move(loop), own_acceptor = std::move(acceptor)] { own_loop->run(); }).detach();
  ::pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
}

}  // namespace forkd::daemon
