#include "forkd/sandbox/creator.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "forkd/host/disk_quota.h"
#include "forkd/sandbox/options.h"
#include "forkd/sandbox/workspace.h"
#include "forkd/snapshots/boot_upload.h"

namespace forkd::daemon {
namespace {

uint32_t checked_count(uint32_t count) {
  if (count > Creator::max_count) {
    fail(ErrorCode::invalid_argument, "one call makes at most ", Creator::max_count, " sandboxes");
  }
  return std::max(count, 1U);
}

// The same for a retry, whatever the order of its labels or its patience.
std::string digest_of(proto::CreateRequest request) {
  request.mutable_options()->clear_wait_ms();
  request.clear_at_once();
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    request.SerializeToCodedStream(&stream);
  }
  return sha256(bytes);
}

}  // namespace

// Ahead of admission, so that a request holds no memory while it waits for a lease.
Task<> Creator::lease_volumes(Order& order) {
  if (order.options.volumes().empty() || !order.shares.empty()) co_return;
  for (proto::VolumeMount& mount : *order.options.mutable_volumes()) mount.clear_private_copy();
  const auto deadline = order.deadline();
  std::vector<volumes::Attachment> leased = co_await volumes::Attachment::lease(host_.volumes, order.call, order.tenant,
                                                                                order.options, order.count, deadline);
  for (volumes::Attachment& each : leased) order.shares.push_back({host_.launcher.new_id(), std::move(each)});
}

Task<> Creator::prepare(Order& order, size_t index, const pool::Launched& launched) {
  const volumes::Attachment none;
  // A parked VM has its ID already.
  if (!order.shares.empty()) order.shares[index].sandbox_id = launched.id;
  const volumes::Attachment& volumes = order.shares.empty() ? none : order.shares[index].volumes;
  co_await prepare_workspace(*launched.vm, order.options, volumes);
}

Task<> Creator::admit(Order& order, uint32_t vcpus, uint64_t memory_bytes, uint64_t cache_bytes) {
  const uint32_t count = order.count;
  const pool::Holding wanted{count, count, count * vcpus, count * memory_bytes};
  const auto wait = std::max(order.deadline() - Clock::now(), Clock::duration());
  order.room = co_await host_.gate.enter(order.call, order.tenant, wanted, cache_bytes, wait);
  order.admitted = Clock::now();
}

Task<> Creator::create(Call& call, Tenant& tenant, const proto::CreateRequest& request, Answer answer) {
  constexpr size_t max_key_bytes = 256;
  check_options(request.options(), host_.cgroups);
  Order order{call, tenant, request.options(), checked_count(request.count()), request.snapshot()};
  order.at_once = request.at_once();
  order.answer = std::move(answer);
  const std::pair<const Tenant*, std::string> key(&tenant, request.idempotency_key());
  if (key.second.empty()) co_return co_await create_anew(order);

  if (key.second.size() > max_key_bytes) {
    fail(ErrorCode::invalid_argument, "an idempotency key has at most ", max_key_bytes, " bytes");
  }
  order.origin.set_key(key.second);
  order.origin.set_request_digest(digest_of(request));
  while (keys_in_flight_.contains(key)) co_await key_settled_.wait();
  if (auto earlier = table_.made_with_key(tenant, key.second); !earlier.empty()) {
    if (earlier.front()->origin.request_digest() != order.origin.request_digest()) {
      fail(ErrorCode::conflict, "the idempotency key belongs to another request, which made sandbox ",
           earlier.front()->id());
    }
    co_return order.answer(earlier);
  }
  keys_in_flight_.insert(key);
  const OnExit settle([this, &key] {
    keys_in_flight_.erase(key);
    key_settled_.notify_all();
  });
  co_await create_anew(order);
}

Task<> Creator::create_anew(Order& order) {
  pool::SnapshotPtr snapshot = co_await snapshots_.resolve(order.tenant, order.snapshot_name);
  const uint32_t vcpus = snapshot->description().shape().vcpus();
  const uint64_t memory_bytes = snapshot->description().shape().memory_bytes();
  co_await lease_volumes(order);
  co_await admit(order, vcpus, memory_bytes, host_.pages.uncached_bytes(*snapshot, order.tenant.sharing_group));
  if (order.options.wait_ms() > 0) {
    // The name may have moved while the request waited. Its room is for the size that it had then.
    pool::SnapshotPtr current = co_await snapshots_.resolve(order.tenant, order.snapshot_name);
    const proto::Shape& now = current->description().shape();
    if (now.vcpus() != vcpus || now.memory_bytes() != memory_bytes) {
      std::exchange(order.room, {});
      co_return co_await create_anew(order);
    }
    snapshot = std::move(current);
  }
  apply_sandbox_defaults(snapshot->description(), host_.settings.network, host_.cgroups, order.options);
  host_.pools.note_request(snapshots_.full_name(order.tenant, order.snapshot_name), snapshot,
                           order.tenant.sharing_group);
  co_await fork_all(order, std::move(snapshot));
}

Task<std::vector<SandboxPtr>> Creator::branch(Call& call, const Tenant& caller, const proto::BranchRequest& request) {
  const SandboxPtr parent = table_.find(caller, request.sandbox());
  co_await lifecycle_.use(call, parent);
  Order order{call, parent->tenant, parent->options, checked_count(request.count()), parent->description.snapshot()};
  if (!request.options().volumes().empty()) {
    fail(ErrorCode::invalid_argument, "a branch has its parent's volumes, and can have no others");
  }
  order.purpose = pool::Purpose::branch;
  order.branched_from = parent->id();
  *order.options.mutable_labels() = parent->description.labels();
  apply_branch_options(request.options(), order.options);
  check_options(order.options, host_.cgroups);
  // What the parent has changed becomes a cache that its branches share. They need their group's cache of the root
  // too, which an adopted parent may not be using.
  parent->running_vm();
  const uint64_t root_bytes = host_.pages.uncached_bytes(parent->base->root_or_self(), order.tenant.sharing_group);
  co_await admit(order, parent->description.vcpus(), parent->description.memory_bytes(),
                 parent->description.private_memory_bytes() + root_bytes);
  pool::SnapshotPtr snapshot = co_await capture_parent(order, parent);
  co_return co_await fork_all(order, std::move(snapshot));
}

Task<pool::SnapshotPtr> Creator::capture_parent(Order& order, SandboxPtr parent) {
  co_await lifecycle_.use(order.call, parent);
  for (proto::VolumeMount& mount : *order.options.mutable_volumes()) mount.set_private_copy(!mount.read_only());
  while (!parent->volumes.empty() && order.shares.size() < order.count) {
    const std::string id = host_.launcher.new_id();
    order.shares.push_back({id, parent->volumes.derive(host_.volumes, order.tenant.name, id)});
  }
  if (!parent->volumes.has_writable()) co_return co_await lifecycle_.capture(order.call, order.tenant, parent);

  const uint64_t volume_bytes = co_await parent->volumes.writable_bytes(host_.workers);
  co_await require_room_for_volumes(host_, table_, order.tenant, order.count * volume_bytes);
  const volumes::Attachment& first = order.shares.front().volumes;
  pool::SnapshotPtr snapshot = co_await lifecycle_.capture(order.call, order.tenant, parent, &first);
  for (size_t index = 1; index < order.count; ++index) {
    check_still_wanted(order);
    co_await order.shares[index].volumes.copy_from(first, host_.volumes.folder(), host_.workers);
  }
  co_return snapshot;
}

Task<SandboxPtr> Creator::boot(Call& call, Tenant& tenant, const proto::BootRequest& request) {
  check_options(request.options(), host_.cgroups);
  const proto::SnapshotDescription description = describe_boot(request, host_.shells.host().cpu());
  Order order{call, tenant, request.options()};
  co_await lease_volumes(order);
  co_await admit(order, request.vcpus(), request.memory_bytes(), 0);
  const uint64_t disk_room = co_await require_disk_room(host_, table_, tenant);
  pool::SnapshotPtr stored;
  if (!request.snapshot().empty()) stored = co_await snapshots_.resolve(tenant, request.snapshot());
  pool::BootFiles files = co_await receive_boot_files(call, description, stored, disk_room, host_);
  files.kernel_arguments = request.kernel_arguments();
  const pool::SnapshotPtr disk = files.disk;
  const std::function<void(const std::shared_ptr<pool::Vm>&)> stop_if_cancelled = [&call](const auto& vm) {
    call.throw_if_ended();
    call.on_cancel([weak = std::weak_ptr(vm)] {
      if (const auto booting = weak.lock()) booting->stop(Error(ErrorCode::cancelled, "the call was cancelled"));
    });
  };
  const OnExit drop([this, &order] { drop_drafts(order); });
  pool::Launched launched = co_await host_.launcher.boot(std::move(files), stop_if_cancelled);
  if (has_workspace(order.options)) co_await prepare(order, 0, launched);
  order.launched.push_back(std::move(launched));
  const std::vector<SandboxPtr> made = co_await enrol(order, disk);
  co_return made.front();
}

Task<std::vector<SandboxPtr>> Creator::fork_all(Order& order, pool::SnapshotPtr snapshot) {
  const OnExit drop([this, &order] { drop_drafts(order); });
  const std::function<Task<>(size_t)> fork = [&](size_t index) { return fork_one(order, index, snapshot); };
  co_await run_at_once(order.count, launches_at_once(), fork);
  co_return co_await enrol(order, snapshot);
}

Task<> Creator::fork_one(Order& order, size_t index, pool::SnapshotPtr snapshot) {
  const auto permit = co_await order.tenant.launches.acquire();
  check_still_wanted(order);
  // A lone sandbox is drafted while its guest starts, which the client need not wait for. Of several, the next
  // daemon should find all or none.
  const bool drafts_early = order.count == 1 && !has_workspace(order.options);
  pool::Launcher::Meanwhile meanwhile;
  if (drafts_early) {
    meanwhile = [&](const pool::Launched& starting) {
      drop_drafts(order);  // That of a parked VM which then failed.
      draft(order, starting, snapshot);
    };
  }
  const std::string& group = order.tenant.sharing_group;
  pool::WarmPools::Claim claim = co_await host_.pools.claim(snapshot, group, meanwhile);
  if (claim.has_pool) host_.metrics.note_pool_request(claim.launched.has_value());
  if (!claim.launched) {
    std::string id = order.shares.empty() ? "" : order.shares[index].sandbox_id;
    claim.launched = co_await host_.launcher.fork(snapshot, group, std::move(id), order.purpose, meanwhile);
  }
  if (has_workspace(order.options)) co_await prepare(order, index, *claim.launched);
  host_.metrics.note_creation(claim.launched->tier, Clock::now() - order.began);
  if (!drafts_early) order.launched.push_back(std::move(*claim.launched));
}

void Creator::check_still_wanted(const Order& order) const {
  if (closed_) fail(ErrorCode::unavailable, "the daemon is stopping");
  if (order.origin.key().empty() || order.options.remove_on_disconnect()) order.call.throw_if_ended();
}

void Creator::draft(Order& order, const pool::Launched& launched, const pool::SnapshotPtr& base) {
  Sandbox& sandbox = *order.drafts.emplace_back(std::make_shared<Sandbox>(order.tenant));
  proto::Sandbox& description = sandbox.description;
  description.set_id(launched.id);
  description.set_tier(launched.tier);
  description.set_branched_from(order.branched_from);
  description.set_snapshot(order.snapshot_name);
  if (base->has_memory()) description.set_snapshot_id(base->id());
  description.set_vcpus(base->description().shape().vcpus());
  description.set_memory_bytes(base->description().shape().memory_bytes());
  description.set_disk_bytes(base->description().disk_bytes());
  description.set_created_unix_ns(unix_time_ns());
  description.set_expires_unix_ns(expiry_from_now(order.options));
  describe_options(order.options, description);
  if (const auto share = std::ranges::find(order.shares, launched.id, &Share::sandbox_id);
      share != order.shares.end()) {
    sandbox.volumes = std::move(share->volumes);
    sandbox.volumes.settle(launched.id);
  }
  sandbox.options = order.options;
  description.mutable_labels()->swap(*sandbox.options.mutable_labels());
  sandbox.origin = order.origin;
  if (order.options.remove_on_disconnect()) sandbox.owner = order.call.connection_number();
  sandbox.requested = order.call.arrival();
  launched.vm->start_times().mark(StartStep::admitted, order.admitted);
  if (order.options.cpu_millis() != 0) limit_cpu(*launched.vm, order.options, description.vcpus());
  table_.attach(sandbox, launched.vm, base);
}

Task<std::vector<SandboxPtr>> Creator::enrol(Order& order, pool::SnapshotPtr base) {
  check_still_wanted(order);
  for (const pool::Launched& launched : std::exchange(order.launched, {})) draft(order, launched, base);
  // The VMM of a lone sandbox has answered this ahead of its guest.
  for (const SandboxPtr& sandbox : order.drafts) co_await sandbox->vm->until_independent();
  check_still_wanted(order);
  std::vector<SandboxPtr> sandboxes = std::exchange(order.drafts, {});
  for (const SandboxPtr& sandbox : sandboxes) {
    sandbox->existence = order.room.split(one_sandbox);
    sandbox->residence = order.room.split(sandbox->residence_holding());
    sandbox->vm->start_times().mark(StartStep::enrolled);
  }
  table_.start_new(sandboxes, [&] { order.answer(sandboxes); });
  co_return sandboxes;
}

void Creator::drop_drafts(Order& order) {
  for (const SandboxPtr& sandbox : std::exchange(order.drafts, {})) {
    table_.detach(*sandbox, Error(ErrorCode::cancelled, "its request failed"));
    sandbox->volumes.release();
  }
}

}  // namespace forkd::daemon
