#include "forkd/fleet/gateway/nomad.h"

#include <boost/json/parse.hpp>

#include "base/error.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "forkd/fleet/tls.h"
#include "forkd/http/listener.h"
#include "forkd/http/socket.h"

namespace forkd::fleet {
namespace {

Fd start_connecting_to_nomad(const std::string& address) {
  if (address.starts_with('/')) return connect_unix(address);
  const asio::ip::tcp::endpoint endpoint = http::parse_endpoint(address, "Nomad");
  Fd socket(
      check(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "create a socket"));
  if (::connect(socket.get(), endpoint.data(), endpoint.size()) < 0 && errno != EINPROGRESS) {
    fail_errno(errno, cat("connect to ", address));
  }
  return socket;
}

// In HTTP/1.0, whose body is whatever comes before the connection closes.
Task<boost::json::array> get_list(const Settings& settings, std::string path) {
  constexpr size_t max_response_bytes = 64 * mib, quoted_bytes = 200;
  const Executor executor = co_await asio::this_coro::executor;
  const auto deadline = Clock::now() + silence_limit;
  const char* token = std::getenv("NOMAD_TOKEN");
  const std::string request = cat("GET ", path, " HTTP/1.0\r\nHost: localhost\r\n",
                                  token == nullptr ? "" : cat("X-Nomad-Token: ", printable(token), "\r\n"), "\r\n");
  http::Socket socket(executor, start_connecting_to_nomad(settings.nomad), "Nomad");
  co_await socket.write(request, silence_limit);
  std::string response;
  for (;;) {
    const std::optional<std::string> bytes = co_await socket.read(deadline);
    if (!bytes || response.size() > max_response_bytes) fail(ErrorCode::timeout, "no whole answer to ", path);
    if (bytes->empty()) break;
    response += *bytes;
  }
  const size_t head_end = response.find("\r\n\r\n");
  const std::string body = head_end == std::string::npos ? "" : response.substr(head_end);
  if (response.find(" 200 ") != response.find(' ') || body.empty()) {
    fail(ErrorCode::unavailable, path, " gave ",
         printable(response.substr(0, response.find('\r')).substr(0, quoted_bytes)), ": ",
         printable(body.substr(std::min(body.size(), body.find_first_not_of("\r\n")), quoted_bytes)));
  }
  const boost::json::value list = boost::json::parse(body);
  co_return list.is_null() ? boost::json::array() : list.as_array();
}

std::string text_at(const boost::json::value& object, std::string_view key) {
  return std::string(object.as_object().at(key).as_string());
}

}  // namespace

Task<std::map<std::string, std::string>> registered_nodes(const Settings& settings) {
  std::string path = cat("/v1/service/", settings.service, "?namespace=", settings.nomad_namespace);
  const boost::json::array services = co_await get_list(settings, std::move(path));
  std::map<std::string, std::string> nodes;
  for (const boost::json::value& service : services) {
    const std::string ip = text_at(service, "Address");
    const std::string host = ip.find(':') == std::string::npos ? ip : cat("[", ip, "]");
    nodes[cat(host, ":", service.as_object().at("Port").as_int64())] = text_at(service, "NodeID");
  }
  co_return nodes;
}

Task<std::set<std::string>> ineligible_machines(const Settings& settings) {
  std::string path = "/v1/nodes";
  const boost::json::array machines = co_await get_list(settings, std::move(path));
  std::set<std::string> found;
  for (const boost::json::value& machine : machines) {
    if (text_at(machine, "SchedulingEligibility") != "eligible") found.insert(text_at(machine, "ID"));
  }
  co_return found;
}

}  // namespace forkd::fleet
