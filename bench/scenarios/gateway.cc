#include <algorithm>
#include <array>

#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/probe_client.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::bench {
namespace {

struct Route {
  void measure(const std::string& snapshot) {
    const Stopwatch creating;
    const std::string id = client.create(snapshot).id();
    create.push_back(creating.microseconds());
    const Stopwatch running;
    run_or_throw(client, id, {"ping"});
    command.push_back(running.microseconds());
    const Stopwatch connecting;
    client::Client newcomer(socket);
    run_or_throw(newcomer, id, {"ping"});
    connect.push_back(connecting.microseconds());
    client.remove(id);
  }

  std::string name;
  std::string socket;
  client::Client client{socket};
  Samples create, command, connect;
};

void measure_routes(const GatewayOptions& options, Report& report) {
  std::array routes{Route{"direct", options.node_socket}, Route{"gateway", options.gateway_socket}};
  // In turns, so that both meet the same noise.
  Pace pace(std::chrono::milliseconds(20));
  for (size_t count = 0; count < options.requests; ++count) {
    for (Route& route : routes) {
      pace.wait();
      route.measure(options.snapshot);
    }
  }
  for (const Route& route : routes) {
    report.add(route.name + "_create_us", route.create);
    report.add(route.name + "_command_us", route.command);
    report.add(route.name + "_connect_us", route.connect);
  }
}

}  // namespace

void measure_gateway(const GatewayOptions& options, Report& report) {
  client::Client gateway(options.gateway_socket);
  const std::string name = snapshot::try_canonical_name(options.snapshot).value_or(options.snapshot);
  const auto is_set = [&](const proto::Pool& pool) { return pool.snapshot() == name && !pool.automatic(); };
  if (!gateway.status().admin() || std::ranges::any_of(gateway.list_pools(), is_set)) {
    return measure_routes(options, report);
  }
  // The nodes' automatic pools would differ with their demand, and so would the two routes' tiers.
  gateway.set_pool(name, 0, 0);
  try {
    measure_routes(options, report);
  } catch (const Error&) {
    gateway.remove_pool(name);
    throw;
  }
  gateway.remove_pool(name);
}

}  // namespace forkd::bench
