#include "forkd/lifecycle.h"

#include <spdlog/spdlog.h>

#include "forkd/disk_quota.h"
#include "forkd/workspace.h"
#include "pool/working_set.h"
#include "snapshot/store/snapshot_writer.h"

namespace forkd::daemon {
namespace {

bool wakes_on_use(proto::Sandbox::Cause cause) {
  return cause == proto::Sandbox::MEMORY || cause == proto::Sandbox::DAEMON;
}

bool is_emergency(proto::Sandbox::Cause cause) {
  return cause == proto::Sandbox::MEMORY || cause == proto::Sandbox::DISK;
}

pool::CaptureOptions capture_options_for(const proto::CommitRequest& request) {
  constexpr size_t most_secrets = 4096, max_secret_bytes = 64 * kib;
  if (request.draft() && !request.name().empty()) fail(ErrorCode::invalid_argument, "a draft has no name");
  if (request.disk_only() && request.record_working_set()) {
    fail(ErrorCode::invalid_argument, "a disk alone has no working set");
  }
  const auto misfits = [](const std::string& secret) { return secret.empty() || secret.size() > max_secret_bytes; };
  if (std::cmp_greater(request.secrets_size(), request.disk_only() ? most_secrets : 0) ||
      std::ranges::any_of(request.secrets(), misfits)) {
    fail(ErrorCode::invalid_argument, "`secrets` needs `disk_only`, and takes up to ", most_secrets, " of 1 byte to ",
         format_size(max_secret_bytes));
  }
  return {.sync = true,
          .scrub = true,
          .settle = request.record_working_set(),
          .disk_only = request.disk_only(),
          .secrets = {request.secrets().begin(), request.secrets().end()}};
}

}  // namespace

Task<std::shared_ptr<pool::Vm>> Lifecycle::use(Call& call, SandboxPtr sandbox) {
  sandbox->last_active = Clock::now();
  while (sandbox->pausing) co_await sandbox->turn.enter();
  if (sandbox->state() == proto::Sandbox::PAUSED &&
      (wakes_on_use(sandbox->description.cause()) || sandbox->options.resume_on_use())) {
    co_await resume(call, sandbox);
  }
  co_return sandbox->running_vm();
}

Task<pool::SnapshotPtr> Lifecycle::capture(Call& call, const Tenant& payer, SandboxPtr sandbox,
                                           const volumes::Attachment* copies, pool::CaptureOptions options) {
  co_await require_disk_room(host_, table_, payer);
  co_await use(call, sandbox);
  const auto pass = co_await sandbox->turn.enter();
  call.throw_if_ended();
  const auto vm = sandbox->running_vm();
  options.sandbox_id = sandbox->id();
  pool::Captured captured;
  if (copies != nullptr) {
    captured = co_await capture_with_volumes(sandbox, *copies);
  } else {
    captured = co_await pool::capture(vm, sandbox->base, pool::AfterCapture::carry_on, host_.store, host_.workers,
                                      std::move(options));
  }
  sandbox->description.set_last_stall_us(captured.stall_us);
  co_await require_disk_room(host_, table_, payer, captured.snapshot);
  co_return captured.snapshot;
}

// The guest's memory holds the state of its file systems, so it cannot run until the copies match that.
Task<pool::Captured> Lifecycle::capture_with_volumes(SandboxPtr sandbox, const volumes::Attachment& copies) {
  const auto vm = sandbox->running_vm();
  const auto start = Clock::now();
  pool::Captured captured =
      co_await pool::capture(vm, sandbox->base, pool::AfterCapture::stay_paused, host_.store, host_.workers);
  const OnExit carry_on([&vm] { pool::abandon_capture(*vm); });
  co_await copies.copy_from(sandbox->volumes, host_.volumes.folder(), host_.workers);
  // Once it has ended, another may have written to them.
  vm->throw_if_stopped();
  captured.stall_us = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start).count();
  co_return captured;
}

Task<proto::Snapshot> Lifecycle::commit(Call& call, const Tenant& caller, const proto::CommitRequest& request) {
  pool::CaptureOptions options = capture_options_for(request);
  const std::string name = request.draft() ? "" : SnapshotService::own_name(caller, request.name());
  const SandboxPtr sandbox = table_.find(caller, request.sandbox());
  if (!sandbox->volumes.empty()) {
    fail(ErrorCode::conflict, "sandbox ", sandbox->id(),
         " has volumes mounted, which a snapshot cannot hold; `branch` copies a sandbox with its volumes");
  }
  co_await use(call, sandbox);
  const proto::Command warm_up = sandbox->complete(request.warm_up());
  pool::SnapshotPtr snapshot = co_await capture(call, caller, sandbox, nullptr, std::move(options));

  if (request.record_working_set()) {
    const auto pass = co_await sandbox->turn.enter();
    call.throw_if_ended();
    // The clone that is traced runs the client's command, so it counts like any other. Its parent is there already.
    const Ticket room = host_.gate.take(caller, sandbox->residence_holding());
    proto::SnapshotDescription description = snapshot->description();
    // The clone also runs the sandbox's processes, so it belongs to that tenant's group, whoever the caller is.
    *description.mutable_working_set() = co_await pool::record_working_set(host_.launcher, host_.workers, snapshot,
                                                                           sandbox->tenant.sharing_group, warm_up);
    co_await host_.workers.run(
        [&] { snapshot = snapshot::SnapshotWriter::repack(host_.store, snapshot, description); });
  }
  call.throw_if_ended();
  if (request.draft()) {
    host_.drafts.keep(call.connection_number(), caller.name, snapshot);
    co_return snapshots_.inspect(caller, snapshot->id());
  }
  proto::Snapshot published = co_await snapshots_.publish(caller, snapshot, name);
  // A golden snapshot is made to be forked. Any other may be a mere checkpoint.
  if (request.record_working_set()) host_.launcher.expect(snapshot, sandbox->tenant.sharing_group);
  co_return published;
}

Task<> Lifecycle::update(SandboxPtr sandbox, const proto::UpdateRequest& request) {
  // A running sandbox changes in one step, so an extension of its TTL need not wait for a commit.
  Turnstile::Pass pass;
  if (sandbox->state() == proto::Sandbox::PAUSED || sandbox->pausing) pass = co_await sandbox->turn.enter();
  const bool paused = sandbox->state() == proto::Sandbox::PAUSED && !sandbox->removed;
  if (!paused) sandbox->running_vm();

  proto::SandboxRecord record = sandbox->record();
  proto::SandboxOptions& options = *record.mutable_options();
  options.mutable_labels()->swap(*record.mutable_sandbox()->mutable_labels());
  for (const auto& [key, value] : request.labels()) (*options.mutable_labels())[key] = value;
  if (request.has_ttl_ms()) options.set_ttl_ms(request.ttl_ms());
  if (request.has_on_timeout()) options.set_on_timeout(request.on_timeout());
  if (request.has_cpu_millis()) options.set_cpu_millis(request.cpu_millis());
  if (request.has_allow()) *options.mutable_allow() = request.allow().rules();
  check_options(options, host_.cgroups);
  options.mutable_labels()->swap(*record.mutable_sandbox()->mutable_labels());
  describe_options(options, *record.mutable_sandbox());
  if (request.has_ttl_ms()) record.mutable_sandbox()->set_expires_unix_ns(expiry_from_now(options));

  if (paused) {
    const pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
    co_await pin(*sandbox, snapshot, record);
  } else {
    table_.write_down(*sandbox, record);
    if (request.has_cpu_millis()) limit_cpu(*sandbox->vm, options, sandbox->description.vcpus());
  }
  sandbox->options = options;
  describe_options(options, sandbox->description);
  *sandbox->description.mutable_labels() = record.sandbox().labels();
  sandbox->description.set_expires_unix_ns(record.sandbox().expires_unix_ns());
  table_.announce(proto::Event::UPDATED, sandbox);
}

Task<> Lifecycle::pin(const Sandbox& sandbox, pool::SnapshotPtr snapshot, proto::SandboxRecord record) {
  const std::string& id = sandbox.id();
  co_await host_.workers.run([&] { host_.store.pin(id, snapshot, record.SerializeAsString()); });
}

Task<pool::SnapshotPtr> Lifecycle::open_paused(const Sandbox& sandbox) {
  if (const std::string& problem = sandbox.description.end_reason(); !problem.empty()) {
    fail(ErrorCode::damaged, "sandbox ", sandbox.id(), " can only be removed: ", problem);
  }
  pool::SnapshotPtr snapshot;
  const std::string id = sandbox.paused_snapshot_id;
  co_await host_.workers.run([&] { snapshot = host_.store.resolve(id); });
  co_return snapshot;
}

Task<> Lifecycle::pause(SandboxPtr sandbox, proto::Sandbox::Cause cause) {
  const auto pass = co_await sandbox->turn.enter();
  if (sandbox->state() == proto::Sandbox::PAUSED && !sandbox->removed) {
    if (cause != proto::Sandbox::REQUEST || !wakes_on_use(sandbox->description.cause())) co_return;
    // From now on only `resume` wakes it.
    proto::SandboxRecord record = sandbox->record();
    record.mutable_sandbox()->set_cause(cause);
    const pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
    co_await pin(*sandbox, snapshot, std::move(record));
    sandbox->description.set_cause(cause);
    co_return;
  }
  // The TTL may have been extended or renewed while this waited for its turn.
  const uint64_t expiry = sandbox->description.expires_unix_ns();
  if (cause == proto::Sandbox::TIMEOUT && (expiry == 0 || expiry > unix_time_ns())) co_return;
  sandbox->pausing = true;
  const OnExit done([&sandbox] { sandbox->pausing = false; });
  co_await put_on_disk(sandbox, cause);
}

Task<> Lifecycle::put_on_disk(SandboxPtr sandbox, proto::Sandbox::Cause cause) {
  // What the daemon does for its own sake is not held against the tenant's quota.
  const bool charged = !wakes_on_use(cause);
  if (charged) co_await require_disk_room(host_, table_, sandbox->tenant);
  const auto vm = sandbox->running_vm();
  const pool::SnapshotPtr base = sandbox->base;
  if (before_stop_) co_await before_stop_(sandbox, false);
  std::string console = co_await vm->console();
  if (sandbox->volumes.has_writable()) {
    // It may be removed without ever running again.
    const std::string problem = co_await flush_volumes(vm, Flush::before_pause);
    if (!problem.empty()) spdlog::warn("if sandbox {} is not resumed, {}", sandbox->id(), problem);
  }
  const pool::Captured captured =
      co_await pool::capture(vm, base, pool::AfterCapture::stay_paused, host_.store, host_.workers);
  sandbox->running_vm();

  // All of the sandbox is in the snapshot now, so it no longer ends if its VM does.
  vm->on_stop(nullptr);
  try {
    if (charged) co_await require_disk_room(host_, table_, sandbox->tenant, captured.snapshot);
    co_await sandbox->volumes.sync(host_.volumes.folder(), host_.workers);
    proto::SandboxRecord record = sandbox->record();
    record.mutable_sandbox()->set_cause(cause);
    co_await pin(*sandbox, captured.snapshot, std::move(record));
  } catch (const std::exception&) {
    pool::abandon_capture(*vm);
    if (sandbox->vm) table_.watch(sandbox);
    throw;
  }
  sandbox->last_console = std::move(console);
  table_.mark_paused(sandbox, captured.snapshot->id(), cause);
}

Task<> Lifecycle::resume(Call& call, SandboxPtr sandbox) {
  const auto still_paused = [&] {
    if (sandbox->state() == proto::Sandbox::PAUSED && !sandbox->removed) return true;
    sandbox->running_vm();
    return false;
  };
  // Only one call waits for room, and it does so without the turn, which a removal needs.
  const auto first = co_await sandbox->resumers.enter();
  uint64_t cache_bytes = 0;
  {
    const auto pass = co_await sandbox->turn.enter();
    if (!still_paused()) co_return;
    const pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
    cache_bytes = host_.pages.uncached_bytes(*snapshot, sandbox->tenant.sharing_group);
  }
  const std::chrono::milliseconds wait(sandbox->options.wait_ms());
  Ticket room = co_await host_.gate.enter(call, sandbox->tenant, sandbox->residence_holding(), cache_bytes, wait);
  const auto pass = co_await sandbox->turn.enter();
  if (!still_paused()) co_return;

  const std::string id = sandbox->id();
  pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
  const std::vector<Fd> volume_files = co_await sandbox->volumes.open();
  pool::Launched launched =
      co_await host_.launcher.fork(snapshot, sandbox->tenant.sharing_group, id, pool::Purpose::resume);
  const auto vm = launched.vm;
  try {
    still_paused();
    if (sandbox->options.cpu_millis() != 0) limit_cpu(*launched.vm, sandbox->options, sandbox->description.vcpus());
    if (sandbox->options.on_timeout() == proto::ON_TIMEOUT_PAUSE) {
      sandbox->description.set_expires_unix_ns(expiry_from_now(sandbox->options));
    }
    sandbox->description.set_tier(launched.tier);
    // The journal has the sandbox before the pin goes, so that a crash at any point leaves one of them.
    table_.attach(*sandbox, std::move(launched.vm), std::move(snapshot));
    // The VMM dies with the daemon until it has read the request not to. Any answer shows that it has.
    co_await vm->console();
    vm->throw_if_stopped();
    co_await host_.workers.run([&] { host_.store.unpin(id); });
    still_paused();
  } catch (const Error& error) {
    table_.detach(*sandbox, error);
    throw;
  }
  sandbox->residence = std::move(room);
  table_.start(sandbox, proto::Event::RESUMED);
  // Not before the pin has gone: its memory would no longer match a volume that this VM had written to.
  sandbox->volumes.attach(*vm, volume_files);
}

Task<> Lifecycle::remove(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason) {
  sandbox->removed = true;
  sandbox->volumes.mark_leaving();
  if (before_stop_ && sandbox->vm && !sandbox->pausing) co_await before_stop_(sandbox, is_emergency(cause));
  const bool flushes = sandbox->volumes.has_writable() && !is_emergency(cause);
  if (sandbox->state() == proto::Sandbox::PAUSED || sandbox->pausing) {
    // At once if no data depends on it, so that whoever has the turn and waits for the guest gives it up.
    const std::string id = sandbox->id();
    if (!flushes) table_.detach(*sandbox, Error(ErrorCode::cancelled, cat("sandbox ", id, " has ended: ", reason)));
    const auto pass = co_await sandbox->turn.enter();
    co_await host_.workers.run([&] { host_.store.unpin(id); });
    // A pause that this has cut short may have left it stopped.
    if (const auto vm = sandbox->vm) pool::resume_vcpus(*vm);
  }
  if (sandbox->vm && flushes) {
    sandbox->vm->on_stop(nullptr);
    const std::string problem = co_await flush_volumes(sandbox->vm, Flush::before_end);
    if (!problem.empty() && sandbox->vm) {
      spdlog::warn("sandbox {} ends, and {}", sandbox->id(), problem);
      reason += cat(", and ", problem);
    }
  }
  table_.end(sandbox, cause, reason);
}

Task<> Lifecycle::pause_or_remove(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason) {
  try {
    co_await pause(sandbox, cause);
    co_return;
  } catch (const std::exception& error) {
    reason += cat(", and it could not be paused: ", printable(error.what()));
  }
  if (!sandbox->removed) co_await remove(sandbox, cause, reason);
}

}  // namespace forkd::daemon
