#pragma once

#include "forkd/network/connections.h"
#include "forkd/network/host_network.h"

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

// Makes the connections that a sandbox's allowlist lets out, on that sandbox's loop.
class Egress {
 public:
  Egress(const Loops& loops, const Settings& settings, HostNetwork& host_network, Connections& connections,
         daemon::SandboxTable& table);

  // Set these two before the loops run. The observer hears every decision, and a guest can cause any number of them.
  using Observer = std::function<void(const Decision&)>;
  void observe(Observer observer) { observer_ = std::move(observer); }
  // The pacer runs before each connection that the allowlist lets out. It can delay it, or refuse it by throwing.
  using Pacer = std::function<Task<>(daemon::SandboxPtr)>;
  void pace_with(Pacer pacer) { pacer_ = std::move(pacer); }

  // Throws if a rule is malformed, or beyond the operator's limit for the sandboxes of `owner`.
  void check_allowlist(const daemon::Tenant& owner, const google::protobuf::RepeatedPtrField<std::string>& rules) const;

 private:
  // A sandbox that has tried to connect.
  struct Dialler;
  using DiallerPtr = std::shared_ptr<Dialler>;

  void follow(proto::Event::Kind kind, const daemon::SandboxPtr& sandbox);
  DiallerPtr dialler_of(const daemon::SandboxPtr& sandbox);
  Policy policy_of(const daemon::Sandbox& sandbox) const;
  void report(Dialler& dialler, const Decision& decision);

  void on_dial(const DiallerPtr& dialler, uint64_t stream, const proto::Dial& request);
  Task<> dial(DiallerPtr dialler, ConnectionPtr connection);
  Task<Verdict> reach(Dialler& dialler, Connection& connection);
  void revoke(Dialler& dialler);

  const Loops& loops_;
  const Settings& settings_;
  HostNetwork& host_network_;
  Connections& connections_;
  Observer observer_;
  Pacer pacer_;
  std::vector<std::map<std::string, DiallerPtr>> by_loop_;
};

}  // namespace forkd::network
