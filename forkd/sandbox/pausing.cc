// A sandbox's way to the disk, and back.
#include <spdlog/spdlog.h>

#include "base/async/notifier.h"
#include "forkd/host/disk_quota.h"
#include "forkd/sandbox/lifecycle.h"
#include "forkd/sandbox/workspace.h"
#include "snapshot/store/data_folder.h"

namespace forkd::daemon {
namespace {

// A guest's progress in getting ready for a pause.
struct Readiness {
  Clock::time_point deadline = Clock::now() + pool::agent_patience;
  std::optional<bool> ready;
  Notifier settled;
};

// This may outlast the pause, so whatever freezes the guest is sent before it first waits.
Task<> get_ready(SandboxPtr sandbox, Lifecycle::StopHook hook, std::shared_ptr<Readiness> readiness) {
  try {
    pool::Vm& vm = *sandbox->running_vm();
    // Frozen processes do not run again before the resume has set their clock.
    std::vector answers{pool::freeze(vm)};
    // It may be removed without ever running again.
    if (sandbox->volumes.has_lasting_writes()) answers.push_back(flush_volumes(vm, false));
    if (hook) co_await hook(sandbox, false);
    for (const auto& answer : answers) co_await answer.get(pool::agent_patience);
    readiness->ready = true;
  } catch (const Error& error) {
    spdlog::debug("sandbox {} did not get ready for its pause: {}", sandbox->id(), error.what());
    readiness->ready = false;
  }
  readiness->settled.notify_all();
}

// Throws if it is neither paused nor running.
bool is_still_paused(const Sandbox& sandbox) {
  if (sandbox.state() == proto::Sandbox::PAUSED && !sandbox.removed) return true;
  sandbox.running_vm();
  return false;
}

}  // namespace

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

Task<> Lifecycle::pause(SandboxPtr sandbox, proto::Sandbox::Cause cause, bool urgent) {
  const bool stops = cause == proto::Sandbox::DAEMON;
  if (urgent || stops) {
    sandbox->gives_way = stops ? Error(ErrorCode::unavailable, "the daemon stopped")
                               : Error(ErrorCode::conflict, "the host ran short of memory, and pauses the sandbox");
    // A commit or a branch may be waiting for a hung guest.
    if (sandbox->vm && !sandbox->pausing && !sandbox->removed) {
      sandbox->vm->agent().give_up_on_answers(*sandbox->gives_way);
    }
  }
  const auto permit = co_await sandbox->turn.acquire();
  if (urgent || stops) sandbox->gives_way.reset();
  if (is_still_paused(*sandbox)) {
    if (cause != proto::Sandbox::REQUEST || !wakes_on_use(sandbox->description.cause())) co_return;
    // From now on only `resume` wakes it.
    proto::SandboxRecord record = sandbox->record();
    record.mutable_sandbox()->set_cause(cause);
    const pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
    co_await pin(*sandbox, snapshot, std::move(record));
    sandbox->description.set_cause(cause);
    co_return;
  }
  if (sandbox->gives_way) throw Error(*sandbox->gives_way);
  // The TTL may have been extended or renewed while this waited for its turn.
  if (cause == proto::Sandbox::TIMEOUT && !sandbox->has_timed_out()) co_return;
  // What the daemon does for its own sake is not held against the tenant's quota.
  const Spender spender = wakes_on_use(cause) ? Spender::daemon : Spender::tenant;
  const bool stays_halted = sandbox->halted || cause == proto::Sandbox::TIMEOUT;
  if (stays_halted && spender == Spender::daemon) cause = proto::Sandbox::TIMEOUT;

  sandbox->pausing = true;
  const OnExit done([&sandbox] { sandbox->pausing = false; });
  // A refusal that is certain need not disturb the guest.
  if (cause == proto::Sandbox::REQUEST) co_await require_disk_room(host_, table_, sandbox->tenant);
  try {
    co_await put_on_disk(sandbox, cause, spender, urgent);
  } catch (const std::exception& error) {
    if (!sandbox->vm) throw;
    table_.watch(sandbox);
    if (sandbox->vm && !stays_halted) end_halt(*sandbox);
    if (sandbox->halted) sandbox->pause_problem = printable(error.what());
    sandbox->describe_wait();
    throw;
  }
}

Task<> Lifecycle::put_on_disk(SandboxPtr sandbox, proto::Sandbox::Cause cause, Spender spender, bool urgent) {
  const auto vm = sandbox->running_vm();
  const auto readiness = std::make_shared<Readiness>();
  if (!sandbox->halted && urgent) {
    if (before_stop_) co_await before_stop_(sandbox, true);
    sandbox->halted = sandbox->unready = true;
    co_await pool::pause_vcpus(*vm);
  }
  if (!sandbox->halted) spawn(host_.executor, get_ready(sandbox, before_stop_, readiness));

  // The guests of all that wait in this line get ready meanwhile, so a stop is patient only once.
  sandbox->running_vm();
  sandbox->measure();
  const auto room = co_await host_.disk.reserve(sandbox->pause_bytes(), spender);
  if (!sandbox->halted) {
    if (!readiness->ready) co_await readiness->settled.wait(readiness->deadline);
    sandbox->running_vm();
    sandbox->halted = true;
    sandbox->unready = !readiness->ready.value_or(false);
    co_await pool::pause_vcpus(*vm);
  }

  std::exception_ptr failure;
  try {
    co_return co_await store_halted(sandbox, cause, spender);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  // The next in line is to find the room that this attempt took.
  co_await host_.workers.run([&] { host_.store.folder().wait_for_removals(); });
  std::rethrow_exception(failure);
}

Task<> Lifecycle::store_halted(SandboxPtr sandbox, proto::Sandbox::Cause cause, Spender spender) {
  const auto vm = sandbox->running_vm();
  const pool::SnapshotPtr base = sandbox->base;
  if (spender == Spender::tenant) co_await require_disk_room(host_, table_, sandbox->tenant);
  std::string console = co_await vm->console();
  const pool::Captured captured =
      co_await pool::capture_as_it_is(vm, base, host_.store, host_.workers, host_.disk.floor_bytes(spender));
  sandbox->running_vm();

  // All of the sandbox is in the snapshot now, so it no longer ends if its VM does.
  vm->on_stop(nullptr);
  if (spender == Spender::tenant) co_await require_disk_room(host_, table_, sandbox->tenant, captured.snapshot);
  co_await sandbox->volumes.sync(host_.volumes.folder(), host_.workers);
  proto::SandboxRecord record = sandbox->record();
  record.mutable_sandbox()->set_cause(cause);
  co_await pin(*sandbox, captured.snapshot, std::move(record));
  sandbox->last_console = std::move(console);
  table_.mark_paused(sandbox, captured.snapshot->id(), cause);
}

void Lifecycle::end_halt(Sandbox& sandbox) {
  sandbox.halted = sandbox.unready = false;
  sandbox.pause_problem.clear();
  sandbox.describe_wait();
  const auto vm = sandbox.vm;
  pool::abandon_capture(*vm);
}

Task<> Lifecycle::resume(Call& call, SandboxPtr sandbox) {
  // Only one call waits for room, and it does so without the turn, which a removal needs.
  const auto first = co_await sandbox->resumers.acquire();
  uint64_t cache_bytes = 0;
  bool paused = false;
  {
    const auto permit = co_await sandbox->turn.acquire();
    paused = is_still_paused(*sandbox);
    if (paused) {
      const pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
      cache_bytes = host_.pages.uncached_bytes(*snapshot, sandbox->tenant.sharing_group);
    }
  }
  if (paused) {
    const std::chrono::milliseconds wait(sandbox->options.wait_ms());
    Reservation room =
        co_await host_.gate.enter(call, sandbox->tenant, sandbox->residence_holding(), cache_bytes, wait);
    if (closed_) fail(ErrorCode::unavailable, "the daemon is stopping");
    co_await wake(sandbox, std::move(room));
  } else if (sandbox->halted) {
    proto::UpdateRequest time_anew;
    time_anew.set_ttl_ms(sandbox->options.ttl_ms());
    co_await update(sandbox, time_anew);
  }
}

Task<> Lifecycle::wake(SandboxPtr sandbox, Reservation room) {
  const auto permit = co_await sandbox->turn.acquire();
  if (!is_still_paused(*sandbox)) co_return;

  const std::string id = sandbox->id();
  pool::SnapshotPtr snapshot = co_await open_paused(*sandbox);
  const std::vector<Fd> volume_files = co_await sandbox->volumes.open();
  const pool::Purpose purpose = sandbox->unready ? pool::Purpose::revive : pool::Purpose::resume;
  pool::Launched launched = co_await host_.launcher.fork(snapshot, sandbox->tenant.sharing_group, id, purpose);
  const auto vm = launched.vm;
  try {
    is_still_paused(*sandbox);
    if (sandbox->options.cpu_millis() != 0) limit_cpu(*launched.vm, sandbox->options, sandbox->description.vcpus());
    if (sandbox->options.on_timeout() == proto::ON_TIMEOUT_PAUSE) {
      sandbox->description.set_expires_unix_ns(expiry_from_now(sandbox->options));
    }
    sandbox->description.set_tier(launched.tier);
    // The journal has the sandbox before the pin goes, so that a crash at any point leaves one of them.
    table_.attach(*sandbox, std::move(launched.vm), std::move(snapshot));
    co_await vm->until_independent();
    vm->throw_if_stopped();
    co_await host_.workers.run([&] { host_.store.unpin(id); });
    is_still_paused(*sandbox);
  } catch (const Error& error) {
    table_.detach(*sandbox, error);
    throw;
  }
  sandbox->residence = std::move(room);
  table_.start(sandbox, proto::Event::RESUMED);
  // Not before the pin has gone: its memory would no longer match a volume that this VM had written to.
  sandbox->volumes.attach(*vm, volume_files);
}

}  // namespace forkd::daemon
