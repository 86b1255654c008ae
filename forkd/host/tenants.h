#pragma once

#include <map>
#include <optional>

#include "base/async/semaphore.h"
#include "base/async/workers.h"
#include "forkd/rpc/call.h"
#include "forkd/settings.h"
#include "proto/sandbox.pb.h"

namespace forkd::daemon {

// Of root and of the daemon's own user.
constexpr std::string_view admin_tenant = "admin";

// For one tenant.
size_t launches_at_once();

struct Tenant {
  bool can_see(const Tenant& owner) const { return admin || this == &owner; }
  // Throws unless this is an administrator.
  void require_admin(std::string_view action) const;

  std::string name;
  bool admin = false;
  std::string sharing_group;  // Only guests of one group share physical pages.
  pool::Quota quota;
  // Keeps one tenant's burst from filling the line for shells.
  Semaphore launches;
  Semaphore last_wakings{1};  // Of paused sandboxes that run once more, to write out their volumes as they are removed.
  size_t calls = 0;
  size_t connections = 0;  // Of its guests.
  Semaphore lookups{8};    // Half of the resolver's threads, which a name server that never answers can hold.
};

// The tenants, which live as long as the daemon, and their API keys.
class Tenants {
 public:
  Tenants(const Settings& settings, Workers& workers);

  // Throws if the peer's key is unknown, or has been removed since.
  Tenant& identify(const Peer& peer);
  // Throws unless the peer has an API key.
  proto::Tokens tokens_for(const Peer& peer, const std::string& sandbox) const;
  Tenant& named(const std::string& name);
  std::vector<const Tenant*> with_disk_quota() const;

  // Changes are durable when these return.
  Task<proto::Key> create_key(std::string tenant);
  Task<> remove_key(std::string id);
  proto::KeyList list_keys() const;

 private:
  using Keys = std::map<std::string, proto::Key>;  // By the digest of the secret.

  Task<> replace_keys(Keys keys);
  void index_keys();
  std::string revocation_path(const std::string& id) const;

  const Settings& settings_;
  Workers& workers_;
  std::string keys_path_;
  std::map<std::string, Tenant> tenants_;
  std::map<uid_t, std::string> names_by_uid_;
  Keys keys_;
  std::map<std::string, std::string> digests_by_id_;
  std::vector<std::string> revoked_ids_;  // Of keys that only their marks keep out, since the file still has them.
  Semaphore keys_writer_{1};
};

}  // namespace forkd::daemon
