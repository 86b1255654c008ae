#include "forkd/fleet/gateway/nomad.h"

#include <boost/json/parse.hpp>
#include <sstream>

#include "base/async/workers.h"
#include "base/net/http_client.h"
#include "forkd/fleet/tls.h"
#include "forkd/http/listener.h"

namespace forkd::fleet {
namespace {

boost::json::array ask_nomad(const std::string& address, const std::string& path) {
  constexpr size_t max_response_bytes = 64 * mib, quoted_bytes = 200;
  const bool is_socket = address.starts_with('/');
  std::ostringstream server;
  if (is_socket) {
    server << "localhost";
  } else {
    server << http::parse_endpoint(address, "Nomad");
  }
  HttpRequest request{.url = cat("http://", server.str(), path), .max_kept_bytes = max_response_bytes};
  if (const char* token = std::getenv("NOMAD_TOKEN")) request.headers.push_back("X-Nomad-Token: " + printable(token));

  HttpClient client({.unix_socket = is_socket ? address : "", .direct = true, .time_limit = silence_limit});
  const HttpResponse response = client.send(request);
  if (response.status != http_ok) {
    fail(ErrorCode::unavailable, path, " gave ", response.status, ": ",
         printable(response.body.substr(0, quoted_bytes)));
  }
  boost::json::value list = boost::json::parse(response.body);
  return list.is_null() ? boost::json::array() : std::move(list.as_array());
}

Task<boost::json::array> get_list(const Settings& settings, std::string path) {
  // Nomad gets a thread of its own, since it may keep that waiting for as long as silence_limit.
  static Workers thread(1);
  boost::json::array list;
  const std::function<void()> job = [&] { list = ask_nomad(settings.nomad, path); };
  co_await thread.run(job);
  co_return list;
}

std::string text_at(const boost::json::value& object, std::string_view key) {
  return std::string(object.as_object().at(key).as_string());
}

}  // namespace

Task<std::map<std::string, std::string>> registered_nodes(const Settings& settings) {
  std::string path = with_parameter("/v1/service/" + settings.service, "namespace", settings.nomad_namespace);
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
