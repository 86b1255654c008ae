#pragma once

#include "forkd/network/host_network.h"
#include "forkd/sandbox/lifecycle.h"

namespace forkd::network {

// What became of a guest's wish to connect, or of a connection whose rule was revoked.
struct Decision {
  const daemon::Sandbox& sandbox;
  std::string destination;         // HOST:PORT, safe to print.
  std::optional<Address> address;  // What it resolved to, if it came to that.
  Verdict verdict = Verdict::allowed;
  std::string failure;   // Why an allowed connection could not be made.
  bool revoked = false;  // It had been allowed, and is cut.
};

// Each sandbox's connections: those that its allowlist lets out, and those that come in through its ports.
class Service {
 public:
  using Observer = std::function<void(const Decision&)>;
  static constexpr size_t max_published_ports = 64;

  Service(daemon::Host& host, daemon::SandboxTable& table, daemon::Lifecycle& lifecycle);
  // Hears every decision. A guest can cause any number of them.
  void observe(Observer observer) { observers_.push_back(std::move(observer)); }
  // The pacer runs before each connection that the allowlist lets out. It can delay it, or refuse it by throwing.
  using Pacer = std::function<Task<>(daemon::SandboxPtr)>;
  void pace_with(Pacer pacer) { pacer_ = std::move(pacer); }

  // Throws if the request has an allowlist that is malformed, or beyond the operator's limit.
  void check_allowlist(const daemon::Tenant& caller, const proto::Request& request) const;

  static bool serves(const proto::Request& request);
  Task<> serve(daemon::CallPtr call, const daemon::Tenant& caller, const proto::Request& request);

 private:
  struct Site;
  struct Connection;
  using SitePtr = std::shared_ptr<Site>;
  using ConnectionPtr = std::shared_ptr<Connection>;

  void follow(proto::Event::Kind kind, const daemon::SandboxPtr& sandbox);
  SitePtr site_of(const daemon::SandboxPtr& sandbox);
  Policy policy_of(const daemon::Sandbox& sandbox) const;
  // Null if the sandbox or the host has too many.
  ConnectionPtr admit(Site& site);
  void report(Site& site, const Decision& decision);

  void on_dial(const SitePtr& site, uint64_t stream, const proto::Dial& request);
  Task<> dial(SitePtr site, ConnectionPtr connection);
  Task<Verdict> reach(Site& site, Connection& connection);
  void revoke(Site& site);

  // The sandbox's record has its published ports, and the site a listener for each that nothing else has taken.
  Task<uint16_t> publish(SitePtr site, uint16_t guest_port);
  Task<> unpublish(SitePtr site, uint16_t guest_port);
  Task<> publish_again(SitePtr site);
  Task<> listen(SitePtr site, uint16_t guest_port, uint16_t host_port);
  void stop_listening(Site& site, uint16_t guest_port);
  Task<> store_ports(daemon::SandboxPtr sandbox);
  Task<bool> runs_or_wakes(daemon::SandboxPtr sandbox);
  Task<> forward(SitePtr site, uint16_t guest_port, std::shared_ptr<Listener> listener);

  Executor executor_;
  const Settings& settings_;
  daemon::SandboxTable& table_;
  daemon::Lifecycle& lifecycle_;
  HostNetwork host_network_;
  std::vector<Observer> observers_;
  Pacer pacer_;
  std::map<std::string, SitePtr> sites_;  // Only of sandboxes that have used the network.
  size_t max_connections_;
  size_t connection_count_ = 0;
  size_t port_count_ = 0;
  std::map<const daemon::Tenant*, size_t> port_counts_;
};

}  // namespace forkd::network
