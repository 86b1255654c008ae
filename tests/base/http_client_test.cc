#include "base/net/http_client.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <future>

#include "base/unix_socket.h"
#include "tests/support/temp_dir.h"

namespace forkd {
namespace {

struct SocketServer {
  // Takes one connection, and returns the head of its request.
  std::future<std::string> answer(const std::string& response) const {
    return std::async(std::launch::async, [this, response] {
      pollfd waiting{.fd = listener.fd(), .events = POLLIN};
      check(::poll(&waiting, 1, -1), "wait for the client");
      const Fd client(check(::accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC), "accept the client"));
      std::string head;
      for (char c = 0; !head.ends_with("\r\n\r\n") && ::read(client.get(), &c, 1) == 1;) head += c;
      write_all(client.get(), bytes_of(response), "the response");
      return head;
    });
  }

  test::TempDir folder;
  UnixListener listener{folder / "socket"};
  HttpSettings settings{.unix_socket = folder / "socket", .direct = true};
};

TEST_CASE_METHOD(SocketServer, "A direct HTTP client reaches a Unix socket, and follows no redirect") {
  auto heard =
      answer("HTTP/1.1 302 Found\r\nLocation: /other\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n");
  const HttpResponse response = HttpClient(settings).send(
      {.url = with_parameter("http://localhost/list", "q", "a b&c"), .headers = {"X-Key: 1"}});
  CHECK(response.status == 302);
  CHECK(response.body == "hi");
  CHECK_THAT(heard.get(), Catch::StartsWith("GET /list?q=a%20b%26c ") && Catch::Contains("X-Key: 1\r\n"));
}

TEST_CASE_METHOD(SocketServer, "An HTTP request fails if its answer is too large, or never comes") {
  const auto heard = answer("HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc");
  CHECK_THROWS_WITH(HttpClient(settings).send({.url = "http://localhost/", .max_kept_bytes = 2}),
                    Catch::Contains("answered with more than"));
  heard.wait();
  settings.time_limit = std::chrono::milliseconds(20);
  CHECK_THROWS_AS(HttpClient(settings).send({.url = "http://localhost/"}), HttpFailure);
}

TEST_CASE("Only loopback's own names and addresses count as loopback") {
  for (const char* host : {"localhost", "localhost:5000", "127.0.0.1", "127.9.9.9:80", "[::1]", "[::1]:5000"}) {
    CHECK(is_loopback_host(host));
  }
  for (const char* host : {"", "localhost.test", "127.0.0.1.test", "10.0.0.1:127", "128.0.0.1", "[::2]", "[::1"}) {
    CHECK_FALSE(is_loopback_host(host));
  }
}

}  // namespace
}  // namespace forkd
