#include "forkd/sandbox/lifecycle.h"

#include <spdlog/spdlog.h>

#include "base/async/semaphore.h"
#include "forkd/host/disk_quota.h"
#include "forkd/sandbox/options.h"
#include "forkd/sandbox/workspace.h"
#include "pool/working_set.h"
#include "snapshot/store/snapshot_writer.h"

namespace forkd::daemon {
namespace {

// For a call that needs the guest.
const std::shared_ptr<pool::Vm>& awake_vm(const Sandbox& sandbox) {
  const auto& vm = sandbox.running_vm();
  if (sandbox.halted) fail(ErrorCode::conflict, "sandbox ", sandbox.id(), " has timed out; resume it first");
  return vm;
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
  while (sandbox->pausing) co_await sandbox->turn.acquire();
  const bool asleep = sandbox->state() == proto::Sandbox::PAUSED || sandbox->halted;
  if (asleep && (wakes_on_use(sandbox->description.cause()) || sandbox->options.resume_on_use())) {
    co_await resume(call, sandbox);
  }
  co_return awake_vm(*sandbox);
}

Task<pool::SnapshotPtr> Lifecycle::capture(Call& call, const Tenant& payer, SandboxPtr sandbox,
                                           const volumes::Attachment* copies, pool::CaptureOptions options) {
  co_await require_disk_room(host_, table_, payer);
  co_await use(call, sandbox);
  const auto permit = co_await sandbox->turn.acquire();
  call.throw_if_ended();
  if (sandbox->gives_way) throw Error(*sandbox->gives_way);
  const auto vm = awake_vm(*sandbox);
  // Its guest would wait for its disk.
  if (options.sync && sandbox->disk_held) {
    host_.gate.refuse(pool::host_disk_refusal(2 * host_.gate.admission().capacity().disk_reserve_bytes()));
  }
  options.sandbox_id = sandbox->id();
  options.keep_free_bytes = host_.disk.floor_bytes(Spender::tenant);
  pool::Captured captured;
  if (copies != nullptr) {
    captured = co_await capture_with_volumes(sandbox, *copies, std::move(options));
  } else {
    captured = co_await pool::capture(vm, sandbox->base, pool::AfterCapture::carry_on, host_.store, host_.workers,
                                      std::move(options));
  }
  sandbox->description.set_last_stall_us(captured.stall_us);
  co_await require_disk_room(host_, table_, payer, captured.snapshot);
  co_return captured.snapshot;
}

// The guest's memory holds the state of its file systems, so it cannot run until the copies match that.
Task<pool::Captured> Lifecycle::capture_with_volumes(SandboxPtr sandbox, const volumes::Attachment& copies,
                                                     pool::CaptureOptions options) {
  const auto vm = sandbox->running_vm();
  const auto start = Clock::now();
  pool::Captured captured = co_await pool::capture(vm, sandbox->base, pool::AfterCapture::stay_paused, host_.store,
                                                   host_.workers, std::move(options));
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
    const auto permit = co_await sandbox->tracers.acquire();
    call.throw_if_ended();
    // The clone that is traced runs the client's command, so it counts like any other. Its parent is there already.
    const Reservation room = host_.gate.take(caller, sandbox->residence_holding());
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
  Semaphore::Permit permit;
  if (sandbox->state() == proto::Sandbox::PAUSED || sandbox->pausing) permit = co_await sandbox->turn.acquire();
  const bool paused = sandbox->state() == proto::Sandbox::PAUSED && !sandbox->removed;
  if (!paused) sandbox->running_vm();

  proto::SandboxRecord record = sandbox->record();
  proto::SandboxOptions& options = *record.mutable_options();
  options.mutable_labels()->swap(*record.mutable_sandbox()->mutable_labels());
  apply_update(request, options);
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
  if (sandbox->halted && !sandbox->has_timed_out()) end_halt(*sandbox);
}

Task<> Lifecycle::remove(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason) {
  const bool emergency = cause == proto::Sandbox::MEMORY;
  const bool flushes = sandbox->volumes.has_lasting_writes() && !emergency;
  std::string problem;
  Semaphore::Permit waking;
  sandbox->volumes.mark_leaving();
  while (flushes && sandbox->pausing) co_await sandbox->turn.acquire();
  if (flushes && sandbox->state() == proto::Sandbox::PAUSED && sandbox->unready && !sandbox->removed) {
    // Its memory may hold writes that its volumes lack. It takes no admission, which could refuse it for good.
    waking = co_await sandbox->tenant.last_wakings.acquire();
    if (closed_) fail(ErrorCode::unavailable, "the daemon is stopping");
    try {
      if (const auto refusal = host_.cores.refusal_for(sandbox->tenant.sharing_group)) throw Refusal(*refusal);
      co_await wake(sandbox, host_.gate.take(sandbox->tenant, sandbox->residence_holding()));
    } catch (const Error& error) {
      problem = unflushed_because(error);
    }
  }

  sandbox->removed = true;
  if (sandbox->halted && !sandbox->pausing) pool::resume_vcpus(*sandbox->vm);
  if (before_stop_ && sandbox->vm && !sandbox->pausing) co_await before_stop_(sandbox, emergency);
  if (sandbox->state() == proto::Sandbox::PAUSED || sandbox->pausing) {
    // At once, so that whoever has the turn and waits for the guest gives it up.
    const std::string id = sandbox->id();
    table_.detach(*sandbox, Error(ErrorCode::cancelled, cat("sandbox ", id, " has ended: ", reason)));
    const auto permit = co_await sandbox->turn.acquire();
    co_await host_.workers.run([&] { host_.store.unpin(id); });
  }
  if (sandbox->vm && flushes) {
    sandbox->vm->on_stop(nullptr);
    problem = co_await flush_volumes_for_good(sandbox->vm);
  }
  if (!problem.empty() && sandbox->state() != proto::Sandbox::ENDED) {
    spdlog::warn("sandbox {} ends, and {}", sandbox->id(), problem);
    reason += cat(", and ", problem);
  }
  table_.end(sandbox, cause, reason);
}

}  // namespace forkd::daemon
