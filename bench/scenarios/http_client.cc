#include "bench/scenarios/http_client.h"

#include <sys/socket.h>

#include <array>

#include "base/error.h"
#include "base/frame.h"
#include "forkd/http/listener.h"

namespace forkd::bench {

HttpClient::HttpClient(const std::string& address, http::Fields fields) : fields_(std::move(fields)) {
  const asio::ip::tcp::endpoint endpoint = http::parse_endpoint(address, "HTTP");
  socket_ = Fd(check(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0), "create a socket"));
  check(::connect(socket_.get(), endpoint.data(), endpoint.size()), "connect to ", address);
  fields_.emplace_back("Host", address);
}

size_t HttpClient::get(const std::string& target) {
  size_t body_bytes = 0;
  exchange("GET", target, "", body_bytes);
  return body_bytes;
}

void HttpClient::ping() {
  std::string envelope(1, '\0');
  append_frame(envelope, R"({"process":{"cmd":"ping"}})");
  size_t body_bytes = 0;
  const std::string events = exchange("POST", "/process.Process/Start", envelope, body_bytes);
  if (events.find("exit status 0") == std::string::npos) {
    fail(ErrorCode::guest_failed, "`ping` failed over HTTP: ", printable(events));
  }
}

std::string HttpClient::exchange(std::string_view method, std::string_view target, std::string_view body,
                                 size_t& body_bytes) {
  constexpr size_t kept_bytes = 1 * kib;
  http::Fields fields = fields_;
  fields.emplace_back("Content-Length", cat(body.size()));
  if (!body.empty()) fields.emplace_back("Content-Type", "application/connect+json");
  const std::string request = cat(http::format_head(cat(method, " ", target, " HTTP/1.1"), fields), body);
  check(::send(socket_.get(), request.data(), request.size(), MSG_NOSIGNAL), "send an HTTP request");

  http::MessageParser parser(http::MessageParser::Kind::response);
  std::string input, tail;
  std::array<char, 64 * kib> buffer;
  while (!parser.done()) {
    const size_t count = check(::recv(socket_.get(), buffer.data(), buffer.size(), 0), "read an HTTP response");
    if (count == 0) parser.feed_end();
    input.append(buffer.data(), count);
    // A call that completes the head stops there.
    if (!parser.has_head()) parser.feed(input);
    const std::string piece = parser.has_head() ? parser.feed(input) : "";
    body_bytes += piece.size();
    tail += piece;
    tail.erase(0, tail.size() - std::min(tail.size(), kept_bytes));
  }
  if (parser.head().status != http::Status::ok) fail(ErrorCode::internal, target, " failed: ", printable(tail));
  return tail;
}

}  // namespace forkd::bench
