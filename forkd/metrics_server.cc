#include "forkd/metrics_server.h"

#include <spdlog/spdlog.h>

#include "client/client.h"
#include "forkd/http/listener.h"

// clang-format off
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

Task<> serve_scrapes(std::shared_ptr<tcp::acceptor> acceptor, std::string socket_path) {
  for (;;) {
    try {
      boost::beast::tcp_stream stream(co_await acceptor->async_accept(asio::use_awaitable));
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
  const auto acceptor = std::make_shared<tcp::acceptor>(forkd::http::listen_on(*loop, address, "metrics"));
  for (size_t count = 0; count < max_scrapers; ++count)
    spawn(loop->get_executor(), serve_scrapes(acceptor, socket_path));
  const tcp::endpoint bound = acceptor->local_endpoint();
  spdlog::info("metrics are at /metrics on {}, port {}", bound.address().to_string(), bound.port());
  forkd::http::run_detached(std::move(loop));
}

}  // namespace forkd::daemon
