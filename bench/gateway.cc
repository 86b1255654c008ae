#include <array>

#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/probe_client.h"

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

}  // namespace

void measure_gateway(const GatewayOptions& options, Report& report) {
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

}  // namespace forkd::bench
