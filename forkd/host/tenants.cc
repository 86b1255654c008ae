#include "forkd/host/tenants.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <filesystem>

#include "base/file.h"
#include "base/random.h"
#include "pool/foreground.h"
#include "snapshot/format/message_file.h"

namespace forkd::daemon {
namespace {

constexpr snapshot::FileType keys_type{"FORKDKEY", 1};

pool::Quota on_top_of(pool::Quota own, const pool::Quota& defaults) {
  if (!own.sandboxes) own.sandboxes = defaults.sandboxes;
  if (!own.memory_bytes) own.memory_bytes = defaults.memory_bytes;
  if (!own.disk_bytes) own.disk_bytes = defaults.disk_bytes;
  if (!own.creations_per_second) own.creations_per_second = defaults.creations_per_second;
  return own;
}

bool is_configured(const proto::Key& key) {
  return key.created_unix_ns() == 0;
}

}  // namespace

size_t launches_at_once() {
  constexpr size_t per_refill = 16;
  return per_refill * pool::refills_at_once();
}

void Tenant::require_admin(std::string_view action) const {
  if (!admin) fail(ErrorCode::permission_denied, "only an administrator can ", action, ", and you are tenant ", name);
}

Tenants::Tenants(const Settings& settings, Workers& workers)
    : settings_(settings), workers_(workers), keys_path_(settings.state_dir + "/keys") {
  for (const auto& [name, tenant] : settings.tenants) {
    if (tenant.uid) names_by_uid_[*tenant.uid] = name;
  }
  // Both can read the state folder anyway.
  names_by_uid_[0] = names_by_uid_[::geteuid()] = admin_tenant;
  const auto stored = snapshot::read_message_file<proto::StoredKeys>(keys_path_, keys_type, "create the keys again");
  for (const auto& key : stored.keys()) {
    if (std::filesystem::exists(revocation_path(key.key().id()))) {
      revoked_ids_.push_back(key.key().id());
    } else {
      keys_[key.sha256()] = key.key();
    }
  }
  for (const auto& [name, tenant] : settings.tenants) {
    for (const std::string& digest : tenant.key_digests) {
      // The same on each node, as tokens need.
      proto::Key& key = keys_[digest];
      if (!key.id().empty())
        fail(ErrorCode::invalid_argument, "a key of tenant ", name, " is also ", key.tenant(), "'s");
      key.set_id(to_hex(sha256(digest).substr(0, sizeof(uint64_t))));
      key.set_tenant(name);
    }
  }
  index_keys();
}

void Tenants::index_keys() {
  digests_by_id_.clear();
  for (const auto& [digest, key] : keys_) digests_by_id_[key.id()] = digest;
}

std::string Tenants::revocation_path(const std::string& id) const {
  return cat(keys_path_, ".", id, ".gone");
}

Tenant& Tenants::identify(const Peer& peer) {
  if (peer.scope) {
    const auto digest = digests_by_id_.find(peer.scope->key_id);
    if (digest == digests_by_id_.end() || !peer.scope->is_proven_by(digest->second)) {
      fail(ErrorCode::permission_denied, "the token is wrong, or its API key has been removed");
    }
    return named(keys_.at(digest->second).tenant());
  }
  if (peer.key_digest) {
    const auto key = keys_.find(*peer.key_digest);
    if (key == keys_.end()) fail(ErrorCode::permission_denied, "the API key is wrong, or has been removed");
    return named(key->second.tenant());
  }
  const auto known = names_by_uid_.find(peer.uid);
  return named(known == names_by_uid_.end() ? cat("uid-", peer.uid) : known->second);
}

proto::Tokens Tenants::tokens_for(const Peer& peer, const std::string& sandbox) const {
  const auto key = keys_.find(peer.key_digest.value_or(""));
  if (key == keys_.end()) fail(ErrorCode::permission_denied, "tokens come from an API key: authenticate with one");
  return make_tokens(key->second.id(), key->first, sandbox);
}

Tenant& Tenants::named(const std::string& name) {
  if (const auto known = tenants_.find(name); known != tenants_.end()) return known->second;
  const auto configured = settings_.tenants.find(name);
  const TenantSettings own = configured == settings_.tenants.end() ? TenantSettings() : configured->second;
  const bool admin = own.admin || name == admin_tenant;
  std::string group = own.sharing_group.empty() ? settings_.sharing_group : own.sharing_group;
  // No configured group is spelled like this, so a tenant cannot join one by the choice of its name.
  if (group.empty()) group = "@" + name;
  Tenant tenant{name, admin, std::move(group), admin ? own.quota : on_top_of(own.quota, settings_.default_quota),
                Semaphore(launches_at_once())};
  return tenants_.emplace(name, std::move(tenant)).first->second;
}

std::vector<const Tenant*> Tenants::with_disk_quota() const {
  std::vector<const Tenant*> found;
  for (const auto& [name, tenant] : tenants_) {
    if (tenant.quota.disk_bytes) found.push_back(&tenant);
  }
  return found;
}

Task<proto::Key> Tenants::create_key(std::string tenant) {
  constexpr size_t secret_bytes = 32;
  check_tenant_name(tenant);
  // A secret this long cannot be guessed, so a plain hash is enough to store.
  const std::string secret = "forkd_" + to_hex(random_bytes(secret_bytes));
  proto::Key key;
  key.set_id(random_id());
  key.set_tenant(tenant);
  key.set_created_unix_ns(unix_time_ns());

  const auto permit = co_await keys_writer_.acquire();
  Keys keys = keys_;
  keys[sha256(secret)] = key;
  co_await replace_keys(std::move(keys));
  key.set_secret(secret);
  co_return key;
}

Task<> Tenants::remove_key(std::string id) {
  const auto permit = co_await keys_writer_.acquire();
  for (const auto& [digest, key] : keys_) {
    if (key.id() == id && is_configured(key))
      fail(ErrorCode::conflict, "that key is in the configuration; remove it there");
  }
  const bool is_known = std::erase_if(keys_, [&](const auto& entry) { return entry.second.id() == id; }) != 0;
  if (is_known) {
    // From now on, whatever the disk does.
    index_keys();
    revoked_ids_.push_back(id);
  } else if (std::ranges::count(revoked_ids_, id) == 0 || std::filesystem::exists(revocation_path(id))) {
    fail(ErrorCode::not_found, "there is no key with that ID; see `forkctl key ls`");
  }
  try {
    co_await replace_keys(keys_);
    co_return;
  } catch (const Error& error) {
    spdlog::warn("key {} is only marked as removed: {}", id, error.what());
  }
  // A second name for the file takes neither a block nor an inode, so a full disk has room for it.
  const std::string mark = revocation_path(id);
  co_await workers_.run([&] {
    if (::link(keys_path_.c_str(), mark.c_str()) != 0) {
      fail_errno(errno, "record the removal, so the key is refused only until the daemon restarts; repeat the request");
    }
    sync_folder(settings_.state_dir);
  });
}

Task<> Tenants::replace_keys(Keys keys) {
  proto::StoredKeys stored;
  for (const auto& [digest, key] : keys) {
    if (is_configured(key)) continue;
    proto::StoredKey& entry = *stored.add_keys();
    entry.set_sha256(digest);
    *entry.mutable_key() = key;
  }
  co_await workers_.run([&] {
    snapshot::write_checked_file(keys_path_, keys_type, stored.SerializeAsString());
    for (const std::string& id : revoked_ids_) ::unlink(revocation_path(id).c_str());
  });
  revoked_ids_.clear();
  keys_ = std::move(keys);
  index_keys();
}

proto::KeyList Tenants::list_keys() const {
  proto::KeyList list;
  for (const auto& [digest, key] : keys_) *list.add_keys() = key;
  std::sort(list.mutable_keys()->begin(), list.mutable_keys()->end(),
            [](const auto& left, const auto& right) { return left.created_unix_ns() < right.created_unix_ns(); });
  return list;
}

}  // namespace forkd::daemon
