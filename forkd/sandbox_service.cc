#include "forkd/sandbox_service.h"

#include "base/random.h"
#include "forkd/boot_upload.h"
#include "forkd/paused_record.h"
#include "pool/capture.h"
#include "pool/working_set.h"
#include "snapshot/store/snapshot_writer.h"

namespace forkd::daemon {
namespace {

void throw_if_ended(const Call& call) {
  if (call.ended()) fail(ErrorCode::cancelled, "the call was cancelled");
}

proto::SandboxOptions branch_options(const Sandbox& parent, const proto::SandboxOptions& own) {
  proto::SandboxOptions options;
  *options.mutable_labels() = parent.description.labels();
  *options.mutable_env() = parent.options.env();
  options.MergeFrom(own);
  check_options(options);
  return options;
}

}  // namespace

SandboxService::SandboxService(Executor executor, Host& host) : executor_(std::move(executor)), host_(host) {
  for (const auto& pin : host_.store.pins()) {
    const SandboxPtr sandbox = read_paused_record(pin);
    table_.add(sandbox);
    // The connection that it was tied to ended with the daemon.
    if (sandbox->options.remove_on_disconnect()) spawn(executor_, remove(sandbox));
  }
}

SandboxPtr SandboxService::enrol(const Call& call, pool::Launched launched, pool::SnapshotPtr base,
                                 const std::string& snapshot_name, proto::SandboxOptions options) {
  auto sandbox = std::make_shared<Sandbox>();
  proto::Sandbox& description = sandbox->description;
  description.set_id(launched.id);
  description.set_tier(launched.tier);
  description.set_snapshot(snapshot_name);
  if (base->has_memory()) description.set_snapshot_id(base->id());
  description.set_vcpus(base->description().shape().vcpus());
  description.set_memory_bytes(base->description().shape().memory_bytes());
  description.set_disk_bytes(base->description().disk_bytes());
  description.set_created_unix_ns(unix_time_ns());
  description.mutable_labels()->swap(*options.mutable_labels());
  if (options.remove_on_disconnect()) sandbox->owner = call.connection_number();
  sandbox->options = std::move(options);
  table_.add(sandbox);
  table_.attach(sandbox, std::move(launched.vm), std::move(base));
  return sandbox;
}

Task<SandboxPtr> SandboxService::create(const Call& call, const proto::CreateRequest& request) {
  check_options(request.options());
  pool::SnapshotPtr snapshot = co_await host_.resolve(request.snapshot());
  std::optional<pool::Launched> launched = co_await host_.pools.claim(snapshot);
  if (!launched) launched = co_await host_.launcher.fork(snapshot, random_id(), pool::Purpose::serve);
  throw_if_ended(call);
  co_return enrol(call, std::move(*launched), std::move(snapshot), request.snapshot(), request.options());
}

Task<SandboxPtr> SandboxService::boot(Call& call, const proto::BootRequest& request) {
  check_options(request.options());
  pool::BootFiles files = co_await receive_boot_files(call, request, host_);
  pool::SnapshotPtr disk = files.disk;
  const std::function<void(const std::shared_ptr<pool::Vm>&)> stop_if_cancelled = [&call](const auto& vm) {
    throw_if_ended(call);
    call.on_cancel([weak = std::weak_ptr(vm)] {
      if (const auto booting = weak.lock()) booting->stop(Error(ErrorCode::cancelled, "the call was cancelled"));
    });
  };
  pool::Launched launched = co_await host_.launcher.boot(std::move(files), stop_if_cancelled);
  throw_if_ended(call);
  co_return enrol(call, std::move(launched), std::move(disk), "", request.options());
}

Task<pool::SnapshotPtr> SandboxService::capture_running(Sandbox& sandbox) {
  const auto pass = co_await sandbox.turn.enter();
  const auto vm = sandbox.running_vm();
  const pool::Captured captured =
      co_await pool::capture(vm, sandbox.base, pool::AfterCapture::carry_on, host_.store, host_.workers);
  sandbox.description.set_last_stall_us(captured.stall_us);
  co_return captured.snapshot;
}

Task<std::vector<SandboxPtr>> SandboxService::branch(const Call& call, const proto::BranchRequest& request) {
  const uint32_t count = std::max(request.count(), 1U);
  if (count > max_branches) fail(ErrorCode::invalid_argument, "one call makes at most ", max_branches, " branches");
  const SandboxPtr parent = table_.find(request.sandbox());
  const proto::SandboxOptions options = branch_options(*parent, request.options());
  const pool::SnapshotPtr snapshot = co_await capture_running(*parent);

  // Nobody sees any of them until all are there.
  std::vector<pool::Launched> launched;
  while (launched.size() < count && !call.ended()) {
    pool::Launched next = co_await host_.launcher.fork(snapshot, random_id(), pool::Purpose::serve);
    launched.push_back(std::move(next));
  }
  throw_if_ended(call);
  std::vector<SandboxPtr> branches;
  for (auto& one : launched) {
    branches.push_back(enrol(call, std::move(one), snapshot, parent->description.snapshot(), options));
  }
  co_return branches;
}

Task<proto::Snapshot> SandboxService::commit(const proto::CommitRequest& request) {
  const std::string name = snapshot::canonical_name(request.name());
  const SandboxPtr sandbox = table_.find(request.sandbox());
  sandbox->running_vm();
  const proto::Command warm_up = sandbox->complete(request.warm_up());
  pool::SnapshotPtr snapshot = co_await capture_running(*sandbox);

  if (request.record_working_set()) {
    proto::SnapshotDescription description = snapshot->description();
    *description.mutable_working_set() =
        co_await pool::record_working_set(host_.launcher, host_.workers, snapshot, warm_up);
    co_await host_.workers.run(
        [&] { snapshot = snapshot::SnapshotWriter::repack(host_.store, snapshot, description); });
  }
  proto::Snapshot published = co_await host_.publish(snapshot, name);
  host_.launcher.expect(snapshot);
  co_return published;
}

Task<> SandboxService::pause(SandboxPtr sandbox) {
  const auto pass = co_await sandbox->turn.enter();
  if (sandbox->description.state() == proto::Sandbox::PAUSED && !sandbox->removed) co_return;
  const auto vm = sandbox->running_vm();
  const pool::SnapshotPtr base = sandbox->base;
  std::string console = co_await vm->console();
  const pool::Captured captured =
      co_await pool::capture(vm, base, pool::AfterCapture::stay_paused, host_.store, host_.workers);
  sandbox->running_vm();

  // All of the sandbox is in the snapshot now, so it no longer ends if its VM does.
  vm->on_stop(nullptr);
  const std::string id = sandbox->id();
  const std::string record = make_paused_record(*sandbox);
  try {
    co_await host_.workers.run([&] { host_.store.pin(id, captured.snapshot, record); });
  } catch (const std::exception&) {
    if (!sandbox->removed) table_.attach(sandbox, vm, base);
    pool::abandon_capture(*vm);
    throw;
  }
  sandbox->paused_snapshot_id = captured.snapshot->id();
  sandbox->last_console = std::move(console);
  sandbox->description.set_state(proto::Sandbox::PAUSED);
  SandboxTable::detach(*sandbox, Error(ErrorCode::conflict, cat("sandbox ", id, " was paused")));
}

Task<> SandboxService::resume(SandboxPtr sandbox) {
  const auto pass = co_await sandbox->turn.enter();
  if (sandbox->description.state() != proto::Sandbox::PAUSED || sandbox->removed) {
    sandbox->running_vm();
    co_return;
  }
  const std::string id = sandbox->id();
  if (const std::string& problem = sandbox->description.end_reason(); !problem.empty()) {
    fail(ErrorCode::damaged, "sandbox ", id, " cannot be resumed: ", problem);
  }
  pool::SnapshotPtr snapshot = co_await host_.resolve(sandbox->paused_snapshot_id);
  pool::Launched launched = co_await host_.launcher.fork(snapshot, id, pool::Purpose::resume);
  co_await host_.workers.run([&] { host_.store.unpin(id); });
  sandbox->paused_snapshot_id.clear();
  sandbox->description.set_tier(launched.tier);
  table_.attach(sandbox, std::move(launched.vm), std::move(snapshot));
}

Task<> SandboxService::remove(SandboxPtr sandbox) {
  const std::string id = sandbox->id();
  const Error reason(ErrorCode::cancelled, cat("sandbox ", id, " was removed"));
  // At once, so that whoever has the turn and waits for the guest gives it up.
  sandbox->removed = true;
  SandboxTable::detach(*sandbox, reason);
  const auto pass = co_await sandbox->turn.enter();
  // It may have been resuming.
  SandboxTable::detach(*sandbox, reason);
  if (sandbox->description.state() == proto::Sandbox::PAUSED)
    co_await host_.workers.run([&] { host_.store.unpin(id); });
  table_.erase(*sandbox);
}

void SandboxService::remove_owned_by(uint64_t connection_number) {
  for (const SandboxPtr& sandbox : table_.owned_by(connection_number)) spawn(executor_, remove(sandbox));
}

}  // namespace forkd::daemon
