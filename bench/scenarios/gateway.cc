#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <future>

#include "base/file.h"
#include "base/number.h"
#include "base/proc_fields.h"
#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/probe_client.h"
#include "bench/scenarios/e2b_client.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::bench {
namespace {

using namespace std::chrono_literals;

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

// The process behind a socket, which is on this machine.
class ServerProcess {
 public:
  explicit ServerProcess(const std::string& socket_path) {
    client::Connection connection(socket_path);
    ucred peer{};
    socklen_t size = sizeof peer;
    check(::getsockopt(connection.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify the server at ", socket_path);
    pid_ = peer.pid;
  }

  double resident_mib() const {
    return static_cast<double>(proc_field(read_file(cat("/proc/", pid_, "/status")), "RssAnon") * kib) / mib;
  }
  double cpu_us() const {
    clockid_t clock = 0;
    timespec used{};
    if (const int error = ::clock_getcpuclockid(pid_, &clock)) fail_errno(error, "find the server's CPU clock");
    check(::clock_gettime(clock, &used), "read the server's CPU clock");
    return std::chrono::duration<double, std::micro>(used.tv_sec * 1s + used.tv_nsec * 1ns).count();
  }
  // A gateway's first thread has its links to the nodes.
  double first_thread_cpu_us() const {
    const std::string statistics = read_file(cat("/proc/", pid_, "/task/", pid_, "/schedstat"));
    const uint64_t used_ns = parse_number<uint64_t>(statistics.substr(0, statistics.find(' '))).value_or(0);
    return std::chrono::duration<double, std::micro>(used_ns * 1ns).count();
  }

 private:
  pid_t pid_;
};

// A tenant's connection. The sandboxes that it makes end with it.
class TenantClient {
 public:
  TenantClient(const std::string& socket_path, const std::string& key) : client_(socket_path) {
    client_.authenticate(key);
  }

  std::string create(const std::string& snapshot, proto::SandboxOptions options = {}) {
    options.set_remove_on_disconnect(true);
    return client_.create(snapshot, options).id();
  }
  // As for any sandbox that is not tied to its client, a gateway takes two calls to the node to make this one.
  void create_and_remove(const std::string& snapshot) { client_.remove(client_.create(snapshot).id()); }

  // Makes a sandbox, and returns the header fields with which E2B's SDKs would reach it.
  HttpFields create_for_http(const std::string& snapshot) {
    const std::string id = create(snapshot);
    proto::Request request;
    request.mutable_tokens()->set_sandbox(id);
    const proto::Reply reply = call_at_once(client_, {request}).front();
    return {{"E2b-Sandbox-Id", id}, {"X-Access-Token", reply.tokens().sandbox_token()}};
  }

 private:
  client::Client client_;
};

double time_ping(E2bClient& client) {
  const Stopwatch running;
  client.ping();
  return running.microseconds();
}

void measure_http_commands(const GatewayOptions& options, Report& report) {
  TenantClient tenant(options.node_socket, options.key);
  const HttpFields sandbox = tenant.create_for_http(options.snapshot);
  E2bClient to_node(options.node_http, sandbox), to_gateway(options.gateway_http, sandbox);
  Samples direct, through_gateway;
  Pace pace(10ms);
  for (size_t count = 0; count < options.requests; ++count) {
    pace.wait();
    direct.push_back(time_ping(to_node));
    pace.wait();
    through_gateway.push_back(time_ping(to_gateway));
  }
  report.add("direct_http_command_us", direct);
  report.add("gateway_http_command_us", through_gateway);
  report.add("http_command_ratio", percentile(through_gateway, 50) / percentile(direct, 50));
}

// Has each of the clients take its steps as fast as it can, on a thread of its own.
void measure_rate(const std::string& name, const GatewayOptions& options, const std::function<void(size_t)>& step,
                  Report& report) {
  const auto run_clients = [&](size_t steps) {
    std::vector<std::future<void>> clients;
    for (size_t index = 0; index < options.clients; ++index) {
      clients.push_back(std::async(std::launch::async, [&step, steps, index] {
        for (size_t count = 0; count < steps; ++count) step(index);
      }));
    }
    for (std::future<void>& client : clients) client.get();
  };
  // The first steps open the links, and have the nodes pull the snapshot.
  constexpr size_t warm_up_steps = 10;
  run_clients(warm_up_steps);
  const ServerProcess gateway(options.gateway_socket);
  const double cpu_before = gateway.cpu_us(), first_thread_before = gateway.first_thread_cpu_us();
  const Stopwatch all;
  run_clients(options.requests);
  const auto steps = static_cast<double>(options.requests * options.clients);
  report.add(name + "_per_second", steps / all.microseconds() * std::micro::den);
  report.add(name + "_gateway_cpu_us", (gateway.cpu_us() - cpu_before) / steps);
  report.add(name + "_link_thread_cpu_us", (gateway.first_thread_cpu_us() - first_thread_before) / steps);
}

void measure_throughput(const GatewayOptions& options, Report& report) {
  std::vector<TenantClient> tenants;
  std::vector<E2bClient> clients;
  for (size_t index = 0; index < options.clients; ++index) {
    TenantClient& tenant = tenants.emplace_back(options.gateway_socket, options.key);
    clients.emplace_back(options.gateway_http, tenant.create_for_http(options.snapshot));
  }
  measure_rate("http_commands", options, [&](size_t index) { clients[index].ping(); }, report);
  measure_rate("creations", options, [&](size_t index) { tenants[index].create_and_remove(options.snapshot); }, report);
}

// Times a neighbour's commands while one tenant lists its sandboxes eight times at once.
void measure_beside_lists(const std::string& name, const std::string& address, const ServerProcess& server,
                          const HttpFields& neighbours_sandbox, const GatewayOptions& options, Report& report) {
  constexpr size_t lists_at_once = 8;
  E2bClient neighbour(address, neighbours_sandbox);
  neighbour.ping();
  const double resident_before = server.resident_mib();
  const Stopwatch listing;
  std::vector<std::future<size_t>> lists;
  for (size_t index = 0; index < lists_at_once; ++index) {
    // Half ask for one long page, which takes more work than a list without a limit.
    const std::string target = index % 2 == 0 ? "/sandboxes" : cat("/v2/sandboxes?limit=", options.listed_sandboxes);
    lists.push_back(std::async(std::launch::async,
                               [&, target] { return E2bClient(address, {{"X-API-Key", options.key}}).get(target); }));
  }
  Samples commands;
  double most_resident = resident_before;
  for (const std::future<size_t>& list : lists) {
    do {
      commands.push_back(time_ping(neighbour));
      most_resident = std::max(most_resident, server.resident_mib());
    } while (list.wait_for(5ms) != std::future_status::ready);
  }
  size_t listed_bytes = 0;
  for (std::future<size_t>& list : lists) listed_bytes += list.get();
  report.add(name + "_lists_ms", listing.microseconds() / std::milli::den);
  report.add(name + "_lists_mib", static_cast<double>(listed_bytes) / mib);
  report.add(name + "_lists_memory_growth_mib", most_resident - resident_before);
  report.add(name + "_command_beside_lists_us", commands);
}

void measure_lists(const GatewayOptions& options, Report& report) {
  constexpr size_t labels = 1000;
  proto::SandboxOptions labelled;
  for (size_t number = 0; number < labels; ++number) (*labelled.mutable_labels())[cat("label-", number)] = "some-value";
  TenantClient owner(options.node_socket, options.key), neighbour(options.node_socket, options.neighbour_key);
  for (size_t count = 0; count < options.listed_sandboxes; ++count) owner.create(options.snapshot, labelled);
  const HttpFields sandbox = neighbour.create_for_http(options.snapshot);
  measure_beside_lists("direct", options.node_http, ServerProcess(options.node_socket), sandbox, options, report);
  measure_beside_lists("gateway", options.gateway_http, ServerProcess(options.gateway_socket), sandbox, options,
                       report);
}

void measure_fleet(const GatewayOptions& options, Report& report) {
  measure_routes(options, report);
  if (options.gateway_http.empty()) return;
  measure_http_commands(options, report);
  measure_throughput(options, report);
  if (!options.neighbour_key.empty()) measure_lists(options, report);
}

}  // namespace

void measure_gateway(const GatewayOptions& options, Report& report) {
  client::Client gateway(options.gateway_socket);
  const std::string name = snapshot::try_canonical_name(options.snapshot).value_or(options.snapshot);
  const auto is_set = [&](const proto::Pool& pool) { return pool.snapshot() == name && !pool.automatic(); };
  if (!gateway.status().admin() || std::ranges::any_of(gateway.list_pools(), is_set)) {
    return measure_fleet(options, report);
  }
  // The nodes' automatic pools would differ with their demand, and so would the two routes' tiers.
  gateway.set_pool(name, 0, 0);
  try {
    measure_fleet(options, report);
  } catch (const Error&) {
    gateway.remove_pool(name);
    throw;
  }
  gateway.remove_pool(name);
}

}  // namespace forkd::bench
