#pragma once

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "forkd/host/journal.h"
#include "forkd/sandbox/sandbox.h"

namespace forkd::daemon {

// The sandboxes that clients can name: running ones, paused ones, and the latest that ended. Each change of state
// goes through here, and so reaches the journal and the observers.
class SandboxTable {
 public:
  static constexpr size_t max_ended = 1024;
  using Observer = std::function<void(proto::Event::Kind, const SandboxPtr&)>;
  using Sandboxes = std::map<std::string, SandboxPtr>;

  explicit SandboxTable(Journal& journal) : journal_(journal) {}
  // An observer must not change the table.
  void observe(Observer observer) { observers_.push_back(std::move(observer)); }

  // Takes an ID, or a prefix that only one has. Another tenant's sandbox is not found.
  SandboxPtr find(const Tenant& caller, const std::string& id) const;
  // The rest leave out those that have ended.
  const Sandboxes& living() const { return living_; }
  const Sandboxes& of_tenant(const Tenant& tenant) const;
  std::vector<SandboxPtr> running() const;
  // Those that have all of the labels, oldest first.
  std::vector<SandboxPtr> matching(const Tenant& caller,
                                   const google::protobuf::Map<std::string, std::string>& labels) const;
  std::vector<SandboxPtr> owned_by(uint64_t connection_number) const;
  std::vector<SandboxPtr> made_with_key(const Tenant& tenant, const std::string& idempotency_key) const;

  // Gives the sandbox its VM, and makes sure that the next daemon would find it. Tell no client before
  // Vm::until_independent() has returned. If this throws, or start() does not follow, call detach().
  void attach(Sandbox& sandbox, std::shared_ptr<pool::Vm> vm, pool::SnapshotPtr base);
  // Kills the sandbox's VM, if it has one, and ends its open calls with `reason`.
  void detach(Sandbox& sandbox, const Error& reason);
  // Notes a change to a running sandbox in the journal.
  void write_down(const Sandbox& sandbox, proto::SandboxRecord record);

  // Frees a running sandbox from the connection that it is tied to.
  void keep(Sandbox& sandbox);

  void start(const SandboxPtr& sandbox, proto::Event::Kind kind);
  // The same, but the client gets its reply before the observers hear, which no other request can come between.
  void start_new(const std::vector<SandboxPtr>& sandboxes, const std::function<void()>& reply);
  // From now on the sandbox ends if its VM does. start() includes this.
  void watch(const SandboxPtr& sandbox);
  void mark_paused(const SandboxPtr& sandbox, std::string snapshot_id, proto::Sandbox::Cause cause);
  void end(const SandboxPtr& sandbox, proto::Sandbox::Cause cause, const std::string& reason);
  void announce(proto::Event::Kind kind, const SandboxPtr& sandbox) const;

 private:
  void mark_running(const SandboxPtr& sandbox);
  void add(const SandboxPtr& sandbox);

  Journal& journal_;
  std::vector<Observer> observers_;
  Sandboxes living_;
  Sandboxes ended_;
  std::deque<std::string> ended_order_;
  std::map<const Tenant*, Sandboxes> by_tenant_;
  std::map<uint64_t, Sandboxes> by_owner_;
  std::map<std::pair<const Tenant*, std::string>, Sandboxes> by_key_;
};

}  // namespace forkd::daemon
