#include "forkd/snapshot_service.h"

#include <spdlog/spdlog.h>

namespace forkd::daemon {

bool can_see_name(const Tenant& caller, std::string_view name) {
  const std::string_view owner = snapshot::owner_of(name);
  return caller.admin || owner.empty() || owner == caller.name;
}

std::string SnapshotService::stored_name(const Tenant& caller, const std::string& name_or_id) const {
  if (caller.admin) return name_or_id;
  if (snapshot::is_snapshot_id(name_or_id)) {
    if (as_seen_by(caller, host_.store.inspect(name_or_id)).names().empty())
      snapshot::fail_no_such_snapshot(name_or_id);
    return name_or_id;
  }
  const std::string name = snapshot::canonical_name(name_or_id);
  if (!can_see_name(caller, name)) snapshot::fail_no_such_snapshot(name);
  const std::string own = cat(caller.name, "@", name);
  return host_.store.has_name(own) ? own : name;
}

proto::Snapshot SnapshotService::as_seen_by(const Tenant& caller, proto::Snapshot snapshot) const {
  auto& names = *snapshot.mutable_names();
  const auto hidden = [&](const std::string& name) { return !can_see_name(caller, name); };
  names.erase(std::remove_if(names.begin(), names.end(), hidden), names.end());
  // Whether this host can run a snapshot is known once the snapshot has been opened.
  const pool::SnapshotPtr open = host_.store.find_open(snapshot.id());
  if (open && snapshot.problem().empty()) {
    snapshot.set_problem(host_.launcher.why_unusable(open->description()).value_or(""));
  }
  return snapshot;
}

Task<pool::SnapshotPtr> SnapshotService::resolve(const Tenant& caller, std::string name) {
  name = stored_name(caller, name);
  pool::SnapshotPtr snapshot = host_.store.find_open(name);
  if (!snapshot) co_await host_.workers.run([&] { snapshot = host_.store.resolve(name); });
  co_return snapshot;
}

proto::SnapshotList SnapshotService::list(const Tenant& caller) const {
  proto::SnapshotList visible;
  for (auto& found : host_.store.list()) {
    proto::Snapshot seen = as_seen_by(caller, std::move(found));
    if (caller.admin || !seen.names().empty()) *visible.add_snapshots() = std::move(seen);
  }
  return visible;
}

proto::Snapshot SnapshotService::inspect(const Tenant& caller, const std::string& name) const {
  return as_seen_by(caller, host_.store.inspect(stored_name(caller, name)));
}

Task<> SnapshotService::verify(const Tenant& caller, std::string name) {
  name = stored_name(caller, name);
  const auto pass = co_await verifiers_.enter();
  co_await host_.workers.run([&] { host_.store.verify(name); });
}

std::string SnapshotService::own_name(const Tenant& caller, const std::string& name) {
  std::string canonical = snapshot::canonical_name(name);
  const std::string_view owner = snapshot::owner_of(canonical);
  if (caller.admin || owner == caller.name) return canonical;
  if (!owner.empty()) caller.require_admin("change another tenant's snapshots");
  return cat(caller.name, "@", canonical);
}

Task<proto::Snapshot> SnapshotService::publish(const Tenant& caller, pool::SnapshotPtr snapshot, std::string name,
                                               std::string origin) {
  name = own_name(caller, name);
  co_await host_.workers.run([&] { host_.store.tag(snapshot, name, origin); });
  host_.pools.names_changed();
  spdlog::info("{} is now snapshot {}", name, snapshot->id());
  co_return as_seen_by(caller, host_.store.inspect(snapshot->id()));
}

Task<> SnapshotService::remove(const Tenant& caller, std::string name) {
  std::vector names{stored_name(caller, name)};
  if (!caller.admin) {
    if (snapshot::is_snapshot_id(name)) {
      const proto::Snapshot seen = inspect(caller, name);
      names.assign(seen.names().begin(), seen.names().end());
    }
    std::erase_if(names, [](const std::string& each) { return snapshot::owner_of(each).empty(); });
    if (names.empty()) caller.require_admin("remove a public snapshot");
  }
  for (const std::string& each : names) co_await host_.workers.run([&] { host_.store.remove(each); });
  host_.pools.names_changed();
}

}  // namespace forkd::daemon
