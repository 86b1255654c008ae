#include "forkd/network/service.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include "base/async/backoff.h"
#include "base/async/semaphore.h"
#include "base/descriptor_limit.h"
#include "base/net/own_addresses.h"
#include "forkd/network/flow.h"
#include "forkd/relay/port_relay.h"

namespace forkd::network {
namespace {

// So that no one guest takes all of the resolver's threads, or fills the log.
constexpr size_t lookups_per_sandbox = 4;
constexpr size_t log_lines_per_minute = 60;

// Guests must not be able to take the descriptors that VMs and clients need.
size_t connections_that_fit() {
  constexpr size_t share = 8;
  return descriptor_limit().rlim_cur / share;
}

// Each takes two descriptors, and one of the host's ephemeral ports.
size_t ports_that_fit() {
  constexpr size_t most = 4096, share = 4;
  return std::min(most, connections_that_fit() / share);
}

// No tenant gets more of something than it leaves free.
bool fair_share_allows(const daemon::Tenant& tenant, size_t own, size_t all, size_t capacity) {
  return all + (tenant.admin ? 0 : own) < capacity;
}

}  // namespace

// It counts against the limits for as long as anything holds it, such as a lookup that its guest has given up on.
struct Service::Connection : Flow {
  Connection(Service& service, daemon::Sandbox& sandbox)
      : Flow(service.executor_, sandbox.vm),
        count(++service.connection_count_),
        tenants_count(++sandbox.tenant.connections) {}
  ~Connection() {
    --count;
    --tenants_count;
  }

  Verdict verdict(const Policy& policy) const {
    return address ? judge(policy, *destination, *address) : judge(policy, *destination);
  }
  Decision decision(const daemon::Sandbox& sandbox, Verdict outcome) const {
    return {sandbox, endpoint_text(destination->host, destination->port), address, outcome};
  }

  size_t& count;
  size_t& tenants_count;
  std::optional<Destination> destination;  // Unless it came in.
  std::optional<Address> address;
};

struct Service::Site {
  std::vector<ConnectionPtr> open_connections() const {
    std::vector<ConnectionPtr> open;
    for (const auto& weak : connections) {
      if (auto connection = weak.lock(); connection && !connection->closed()) open.push_back(std::move(connection));
    }
    return open;
  }
  bool publishes(uint16_t guest_port, const std::shared_ptr<Listener>& listener) const {
    return ports.contains(guest_port) && ports.at(guest_port) == listener;
  }

  daemon::SandboxPtr sandbox;
  Policy policy;
  std::vector<std::weak_ptr<Connection>> connections;
  Semaphore lookups{lookups_per_sandbox};
  std::map<uint16_t, std::shared_ptr<Listener>> ports;  // By the guest's port.
  Semaphore publishers{1};
  Clock::time_point log_minute_ends;
  size_t log_lines = 0;
};

Service::Service(daemon::Host& host, daemon::SandboxTable& table, daemon::Lifecycle& lifecycle)
    : executor_(host.executor),
      settings_(host.settings.network),
      table_(table),
      lifecycle_(lifecycle),
      host_network_(settings_, host.settings.inside_emulated_host),
      max_connections_(std::min<size_t>(settings_.connections, connections_that_fit())) {
  // Now, so that judging a guest's connection cannot fail for want of a descriptor.
  own_addresses();
  table_.observe([this](proto::Event::Kind kind, const daemon::SandboxPtr& sandbox) { follow(kind, sandbox); });
}

void Service::check_allowlist(const daemon::Tenant& caller, const proto::Request& request) const {
  const auto check_rules = [&](const auto& rules, const std::string& sandbox = "") {
    if (rules.empty()) return;
    const auto limit = settings_.limit_for((sandbox.empty() ? caller : table_.find(caller, sandbox)->tenant).admin);
    for (const std::string& text : rules) {
      const Rule rule = Rule::parse(text);
      if (!limit || covers(*limit, rule)) continue;
      fail(ErrorCode::permission_denied, "this host lets no such sandbox connect to ", text,
           "; its operator can change that with `limit` under [network]");
    }
  };
  check_rules(request.create().options().allow());
  check_rules(request.boot().options().allow());
  check_rules(request.branch().options().allow(), request.branch().sandbox());
  check_rules(request.update().allow().rules(), request.update().sandbox());
}

void Service::follow(proto::Event::Kind kind, const daemon::SandboxPtr& sandbox) {
  if ((kind == proto::Event::ADOPTED || kind == proto::Event::PAUSED || kind == proto::Event::RESUMED) &&
      !sandbox->published_ports.empty()) {
    spawn(executor_, publish_again(site_of(sandbox)));
  }
  if (kind == proto::Event::CREATED || kind == proto::Event::RESUMED || kind == proto::Event::ADOPTED) {
    sandbox->vm->agent().on_dial([this, weak = std::weak_ptr(sandbox)](uint64_t stream, const proto::Dial& request) {
      on_dial(site_of(daemon::SandboxPtr(weak)), stream, request);
    });
    return;
  }
  const auto found = sites_.find(sandbox->id());
  if (found == sites_.end()) return;
  const SitePtr site = found->second;
  if (kind == proto::Event::UPDATED) {
    site->policy = policy_of(*sandbox);
    revoke(*site);
  } else if (kind == proto::Event::ENDED) {
    sites_.erase(found);
    while (!site->ports.empty()) stop_listening(*site, site->ports.begin()->first);
    // Those that the guest was done with, and whose peers have yet to read the rest.
    for (const ConnectionPtr& connection : site->open_connections()) connection->cut();
  }
}

Service::SitePtr Service::site_of(const daemon::SandboxPtr& sandbox) {
  if (const auto found = sites_.find(sandbox->id()); found != sites_.end()) return found->second;
  const auto site = std::make_shared<Site>();
  site->sandbox = sandbox;
  site->policy = policy_of(*sandbox);
  return sites_[sandbox->id()] = site;
}

Policy Service::policy_of(const daemon::Sandbox& sandbox) const {
  Policy policy{.limit = settings_.limit_for(sandbox.tenant.admin)};
  for (const std::string& text : sandbox.options.allow()) policy.allowed.push_back(Rule::parse(text));
  return policy;
}

Service::ConnectionPtr Service::admit(Site& site) {
  std::erase_if(site.connections, [](const auto& weak) { return weak.expired(); });
  const daemon::Tenant& tenant = site.sandbox->tenant;
  if (site.connections.size() >= settings_.connections_per_sandbox ||
      !fair_share_allows(tenant, tenant.connections, connection_count_, max_connections_)) {
    return nullptr;
  }
  auto connection = std::make_shared<Connection>(*this, *site.sandbox);
  site.connections.push_back(connection);
  return connection;
}

void Service::report(Site& site, const Decision& decision) {
  for (const Observer& observer : observers_) observer(decision);

  const std::string& id = decision.sandbox.id();
  const std::string where = decision.destination + (decision.address ? cat(" (", decision.address->text(), ")") : "");
  const bool allowed = decision.verdict == Verdict::allowed;
  if (allowed && decision.failure.empty()) return spdlog::debug("sandbox {} connected to {}", id, where);
  if (const auto now = Clock::now(); now >= site.log_minute_ends) {
    site.log_minute_ends = now + std::chrono::minutes(1);
    site.log_lines = 0;
  }
  if (++site.log_lines > log_lines_per_minute) return;
  const char* what = decision.revoked ? "was cut off from" : "was denied";
  spdlog::info("sandbox {} {} {}: {}{}", id, allowed ? "could not reach" : what, where,
               allowed ? decision.failure : explain(decision.verdict),
               site.log_lines == log_lines_per_minute ? "; no more of these are logged this minute" : "");
}

void Service::on_dial(const SitePtr& site, uint64_t stream, const proto::Dial& request) {
  const auto vm = site->sandbox->vm;
  const auto destination = Destination::parse(request.host(), request.port());
  const Verdict verdict = destination ? judge(site->policy, *destination) : Verdict::malformed;
  const ConnectionPtr connection = verdict == Verdict::allowed ? admit(*site) : nullptr;
  if (!connection) {
    report(*site, {.sandbox = *site->sandbox,
                   .destination = destination ? endpoint_text(destination->host, destination->port)
                                              : cat(printable(request.host()), ":", request.port()),
                   .verdict = verdict == Verdict::allowed ? Verdict::too_many : verdict});
    return vm->agent().cancel(stream);
  }
  connection->destination = destination;
  connection->accept(stream);
  spawn(executor_, dial(site, connection));
}

Task<> Service::dial(SitePtr site, ConnectionPtr connection) {
  Verdict verdict = Verdict::allowed;
  std::string failure;
  try {
    if (pacer_) co_await pacer_(site->sandbox);
    verdict = co_await reach(*site, *connection);
  } catch (const std::exception& error) {
    failure = printable(error.what());
  }
  Decision decision = connection->decision(*site->sandbox, verdict);
  decision.failure = failure;
  report(*site, decision);
  if (verdict != Verdict::allowed || !failure.empty()) connection->cut();
}

// The allowlist can change during each wait. revoke() then closes the connection, which therefore names the address
// that it is trying.
Task<Verdict> Service::reach(Site& site, Connection& connection) {
  const Destination& destination = *connection.destination;
  const auto check_still_wanted = [&] {
    if (connection.closed()) fail(ErrorCode::cancelled, "the connection ended before it was made");
  };
  check_still_wanted();
  if (settings_.proxy && settings_.proxy_resolves && !destination.address &&
      !settings_.hosts.contains(destination.host)) {
    Fd socket = co_await host_network_.connect_by_proxy(destination.host, destination.port);
    connection.connect(std::move(socket));
    co_return Verdict::allowed;
  }

  std::vector<Address> addresses;
  {
    const auto permit = co_await site.lookups.acquire();
    daemon::Tenant& tenant = site.sandbox->tenant;
    Semaphore::Permit tenants_permit;
    if (!destination.address && !tenant.admin) tenants_permit = co_await tenant.lookups.acquire();
    check_still_wanted();
    addresses = co_await host_network_.resolve(destination);
  }
  Verdict verdict = Verdict::allowed;
  std::exception_ptr failure;
  for (const Address& address : addresses) {
    check_still_wanted();
    connection.address = address;
    verdict = connection.verdict(site.policy);
    if (verdict != Verdict::allowed) continue;
    try {
      // What was judged is what is dialled, so a name cannot change its answer in between.
      Task<Fd> connecting = settings_.proxy && !is_private(address)
                                ? host_network_.connect_by_proxy(address.text(), destination.port)
                                : host_network_.connect(address, destination.port);
      Fd socket = co_await std::move(connecting);
      connection.connect(std::move(socket));
      co_return verdict;
    } catch (const Error&) {
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  co_return verdict;
}

void Service::revoke(Site& site) {
  for (const ConnectionPtr& connection : site.open_connections()) {
    if (!connection->destination) continue;
    Decision decision = connection->decision(*site.sandbox, connection->verdict(site.policy));
    if (decision.verdict == Verdict::allowed) continue;
    decision.revoked = true;
    report(site, decision);
    connection->cut();
  }
}

bool Service::serves(const proto::Request& request) {
  return request.has_publish_port() || request.has_unpublish_port() || request.has_connect_port();
}

Task<> Service::serve(daemon::CallPtr call, const daemon::Tenant& caller, const proto::Request& request) {
  const proto::PortRef& ref = request.has_publish_port()   ? request.publish_port()
                              : request.has_connect_port() ? request.connect_port()
                                                           : request.unpublish_port();
  if (ref.port() == 0 || ref.port() > UINT16_MAX) fail(ErrorCode::invalid_argument, "a port is from 1 to 65535");
  const auto guest_port = static_cast<uint16_t>(ref.port());
  const daemon::SandboxPtr sandbox = table_.find(caller, ref.sandbox());
  proto::Reply reply;
  if (request.has_unpublish_port()) {
    if (sandbox->state() == proto::Sandbox::ENDED || !sandbox->published_ports.contains(guest_port)) {
      fail(ErrorCode::not_found, "sandbox ", sandbox->id(), " does not publish port ", guest_port);
    }
    co_await unpublish(site_of(sandbox), guest_port);
    reply.mutable_done();
    co_return call->finish(std::move(reply));
  }

  const auto vm = co_await lifecycle_.use(*call, sandbox);
  if (request.has_connect_port()) co_return co_await relay_port(call, vm, guest_port);
  const uint16_t host_port = co_await publish(site_of(sandbox), guest_port);
  reply.mutable_published_port()->set_address(endpoint_text("127.0.0.1", host_port));
  reply.mutable_published_port()->set_host_port(host_port);
  reply.mutable_published_port()->set_guest_port(guest_port);
  call->finish(std::move(reply));
}

Task<uint16_t> Service::publish(SitePtr site, uint16_t guest_port) {
  const auto permit = co_await site->publishers.acquire();
  daemon::Sandbox& sandbox = *site->sandbox;
  if (const auto known = sandbox.published_ports.find(guest_port); known != sandbox.published_ports.end()) {
    co_await listen(site, guest_port, known->second);
    co_return known->second;
  }
  if (sandbox.published_ports.size() >= max_published_ports) {
    fail(ErrorCode::exhausted, "a sandbox publishes at most ", max_published_ports,
         " ports; close one with `forkctl port --close`");
  }
  co_await listen(site, guest_port, 0);
  const uint16_t host_port = sandbox.published_ports[guest_port] = site->ports.at(guest_port)->port;
  try {
    co_await store_ports(site->sandbox);
  } catch (const std::exception&) {
    sandbox.published_ports.erase(guest_port);
    stop_listening(*site, guest_port);
    throw;
  }
  co_return host_port;
}

// The port closes even if that cannot be stored. The record then keeps it, so that the request can be repeated.
Task<> Service::unpublish(SitePtr site, uint16_t guest_port) {
  const auto permit = co_await site->publishers.acquire();
  stop_listening(*site, guest_port);
  auto removed = site->sandbox->published_ports.extract(guest_port);
  try {
    co_await store_ports(site->sandbox);
  } catch (const std::exception&) {
    site->sandbox->published_ports.insert(std::move(removed));
    throw;
  }
}

Task<> Service::publish_again(SitePtr site) {
  const auto permit = co_await site->publishers.acquire();
  for (const auto& [guest_port, host_port] : site->sandbox->published_ports) {
    try {
      co_await listen(site, guest_port, host_port);
    } catch (const Error& error) {
      spdlog::warn("{}", error.what());
    }
  }
}

// An update that changes nothing stores the record, whether the sandbox runs or is paused.
Task<> Service::store_ports(daemon::SandboxPtr sandbox) {
  const proto::UpdateRequest no_change;
  co_await lifecycle_.update(std::move(sandbox), no_change);
}

Task<> Service::listen(SitePtr site, uint16_t guest_port, uint16_t host_port) {
  if (site->ports.contains(guest_port)) co_return;
  const daemon::Sandbox& sandbox = *site->sandbox;
  const auto listener = std::make_shared<Listener>();
  try {
    *listener = co_await host_network_.listen(host_port);
  } catch (const Error& error) {
    if (host_port == 0) throw;
    fail(ErrorCode::conflict, "port ", guest_port, " of sandbox ", sandbox.id(),
         " has not got its address back: ", error.what(),
         "; free that port and ask again, or get another after `forkctl port --close`");
  }
  if (sandbox.state() == proto::Sandbox::ENDED) sandbox.running_vm();
  size_t& own_ports = port_counts_[&sandbox.tenant];
  if (host_port == 0 && !fair_share_allows(sandbox.tenant, own_ports, port_count_, ports_that_fit())) {
    fail(ErrorCode::exhausted, "the host publishes too many ports; close one with `forkctl port --close`");
  }
  site->ports[guest_port] = listener;
  ++own_ports;
  ++port_count_;
  spawn(executor_, forward(site, guest_port, listener));
}

void Service::stop_listening(Site& site, uint16_t guest_port) {
  const auto listening = site.ports.extract(guest_port);
  if (!listening) return;
  ::shutdown(listening.mapped()->handle.get(), SHUT_RDWR);
  --port_counts_[&site.sandbox->tenant];
  --port_count_;
}

// A connection is a use like any call, so it resumes a sandbox that the daemon paused.
Task<bool> Service::runs_or_wakes(daemon::SandboxPtr sandbox) {
  daemon::Call nobodys;
  try {
    co_await lifecycle_.use(nobodys, sandbox);
  } catch (const Error& error) {
    spdlog::debug("sandbox {} takes no connection: {}", sandbox->id(), error.what());
    co_return false;
  }
  co_return sandbox->state() == proto::Sandbox::RUNNING && sandbox->vm;
}

Task<> Service::forward(SitePtr site, uint16_t guest_port, std::shared_ptr<Listener> listener) {
  Backoff backoff;
  while (site->publishes(guest_port, listener)) {
    try {
      Fd socket = co_await host_network_.accept(*listener);
      backoff.reset();
      const bool runs = co_await runs_or_wakes(site->sandbox);
      const bool open = runs && site->publishes(guest_port, listener);
      if (const ConnectionPtr connection = open ? admit(*site) : nullptr)
        connection->open(guest_port, std::move(socket));
      continue;
    } catch (const std::exception& error) {
      if (!site->publishes(guest_port, listener)) break;
      spdlog::warn("sandbox {}, port {}: {}", site->sandbox->id(), guest_port, error.what());
    }
    co_await sleep_for(backoff.next());
  }
}

}  // namespace forkd::network
