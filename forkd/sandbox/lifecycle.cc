#include "forkd/sandbox/lifecycle.h"

#include <spdlog/spdlog.h>

#include "base/async/descriptor.h"
#include "forkd/sandbox/workspace.h"

namespace forkd::daemon {
namespace {

Task<> hold_until_process_ends(std::shared_ptr<pool::Vm> vm, Semaphore::Permit /*permit*/) {
  // Beyond this it is mostly waiting for the kernel, which must not limit how fast a tenant can remove.
  constexpr std::chrono::milliseconds longest(5);
  try {
    co_await until_ready(vm->pidfd(), ReadyFor::reading, Clock::now() + longest);
  } catch (const Error&) {
    // Descriptors have run out, and the next removal frees some.
    co_return;
  }
}

}  // namespace

const std::shared_ptr<pool::Vm>& awake_vm(const Sandbox& sandbox) {
  const auto& vm = sandbox.running_vm();
  if (sandbox.state.is(Phase::frozen))
    fail(ErrorCode::conflict, "sandbox ", sandbox.id, " has timed out; resume it first");
  return vm;
}

bool is_still_paused(const Sandbox& sandbox) {
  if (sandbox.state.is_on_disk()) return true;
  sandbox.running_vm();
  return false;
}

Task<std::shared_ptr<pool::Vm>> Lifecycle::use(Call& call, SandboxPtr sandbox) {
  SandboxState& state = sandbox->state;
  sandbox->summary.lock()->last_active = Clock::now();
  if (state.is(Phase::pausing)) co_await state.until_past(Phase::pausing);
  const bool asleep = state.is_on_disk() || state.is(Phase::frozen);
  if (asleep && (wakes_on_use(sandbox->description.cause()) || sandbox->options.resume_on_use())) {
    co_await resume(call, sandbox);
  }
  co_return awake_vm(*sandbox);
}

Task<> Lifecycle::resume(Call& call, SandboxPtr sandbox) {
  SandboxState& state = sandbox->state;
  SandboxState::Turn turn = co_await state.take_turn();
  // Only one call waits for room.
  while (state.is(Phase::resuming)) {
    turn.reset();
    co_await state.until_past(Phase::resuming);
    turn = co_await state.take_turn();
  }
  if (!is_still_paused(*sandbox)) {
    turn.reset();
    proto::UpdateRequest time_anew;
    time_anew.set_ttl_ms(sandbox->options.ttl_ms());
    if (state.is(Phase::frozen)) co_await uses_.editor.update(sandbox, time_anew);
    // Another attempt to pause it may have come in between.
    if (state.is_on_disk()) co_await resume(call, sandbox);
    co_return;
  }

  state.move_to(Phase::resuming);
  const OnExit unless_woken([&state] {
    if (state.is(Phase::resuming)) state.move_to(Phase::paused);
  });
  pool::SnapshotPtr snapshot = co_await uses_.pins.open(*sandbox);
  const uint64_t cache_bytes = uses_.launcher.uncached_bytes(*snapshot, sandbox->tenant.sharing_group);
  // It waits without these two, which a removal has to free.
  snapshot.reset();
  turn.reset();
  const std::chrono::milliseconds wait(sandbox->options.wait_ms());
  const pool::Holding wanted = sandbox->running_holding();
  Reservation room = co_await uses_.gate.enter(call, sandbox->tenant, wanted, cache_bytes, wait);
  co_await wake(sandbox, std::move(room));
}

Task<> Lifecycle::wake(SandboxPtr sandbox, Reservation room) {
  if (closed_) fail(ErrorCode::unavailable, "the daemon is stopping");
  const auto turn = co_await sandbox->state.take_turn();
  if (!is_still_paused(*sandbox)) co_return;

  const pool::SnapshotPtr snapshot = co_await uses_.pins.open(*sandbox);
  const std::vector<Fd> volume_files = co_await sandbox->volumes.open();
  const pool::Purpose purpose = sandbox->unready ? pool::Purpose::revive : pool::Purpose::resume;
  const pool::Launched launched =
      co_await uses_.launcher.fork(snapshot, sandbox->tenant.sharing_group, sandbox->id, purpose);
  try {
    is_still_paused(*sandbox);
    sandbox->vm = launched.vm;
    sandbox->base = snapshot;
    if (sandbox->options.cpu_millis() != 0) co_await sandbox->limit_cpu();
    is_still_paused(*sandbox);
    if (sandbox->options.on_timeout() == proto::ON_TIMEOUT_PAUSE) {
      sandbox->description.set_expires_unix_ns(expiry_from_now(sandbox->options));
    }
    sandbox->description.set_tier(launched.tier);
    // The journal has the sandbox before the pin goes, so that a crash at any point leaves one of them.
    std::vector<SandboxPtr> alone(1, sandbox);
    co_await uses_.table.journal_vms(std::move(alone));
    co_await launched.vm->until_independent();
    launched.vm->throw_if_stopped();
    co_await uses_.pins.unpin(*sandbox);
    is_still_paused(*sandbox);
  } catch (const Error& error) {
    uses_.table.drop_vm(*sandbox, error);
    throw;
  }
  sandbox->room = std::move(room);
  uses_.table.start(sandbox);
  uses_.table.announce_start(sandbox, proto::Event::RESUMED);
  // Not before the pin has gone: its memory would no longer match a volume that this VM had written to.
  sandbox->volumes.attach(*launched.vm, volume_files);
}

Task<> Lifecycle::remove(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason) {
  SandboxState& state = sandbox->state;
  const Executor executor = co_await asio::this_coro::executor;
  const bool emergency = cause == proto::Sandbox::MEMORY;
  sandbox->volumes.mark_leaving();
  std::string problem;
  Semaphore::Permit waking;
  if (!emergency && sandbox->volumes.has_lasting_writes()) {
    co_await state.until_past(Phase::pausing);
    if (state.is_on_disk() && sandbox->unready) {
      waking = co_await sandbox->tenant.last_wakings.acquire();
      problem = co_await wake_to_flush(sandbox);
    }
  }
  if (state.is(Phase::ended)) co_return;

  const bool has_guest = sandbox->vm && !state.is(Phase::pausing) && !state.is_on_disk();
  const bool was_frozen = state.is(Phase::frozen);
  state.move_to(Phase::removing);
  if (has_guest) {
    if (was_frozen) pool::resume_vcpus(*std::shared_ptr(sandbox->vm));
    problem = co_await stop_guest(sandbox, emergency);
  } else {
    // At once, so that whoever has the turn and waits for the guest gives it up.
    uses_.table.drop_vm(*sandbox, Error(ErrorCode::cancelled, cat("sandbox ", sandbox->id, " has ended: ", reason)));
    const auto turn = co_await state.take_turn();
    co_await uses_.pins.unpin(*sandbox);
  }
  // Hundreds of processes that end at once would take the CPUs from all other tenants. One whose changed paths
  // have just been collected must not run on, though.
  Semaphore::Permit ending;
  if (sandbox->vm && !emergency && !sandbox->options.audit_changes())
    ending = co_await sandbox->tenant.removals.acquire();
  const std::shared_ptr<pool::Vm> vm = sandbox->vm;
  if (!problem.empty() && !state.is(Phase::ended)) {
    spdlog::warn("sandbox {} ends, and {}", sandbox->id, problem);
    reason += cat(", and ", problem);
  }
  const bool has_variables = !sandbox->options.env().empty();
  uses_.table.end(sandbox, cause, reason);
  if (vm && ending) spawn_later(executor, hold_until_process_ends(vm, std::move(ending)));
  // They may be secrets. Any other entry can stay for a moment, since it names a process that has been killed.
  if (has_variables) co_await uses_.table.flush_journal();
}

// The memory of one that was not ready for its pause may hold writes that its volumes lack. It takes no admission,
// which could refuse it for good. Returns what went wrong, or nothing.
Task<std::string> Lifecycle::wake_to_flush(SandboxPtr sandbox) {
  if (closed_) fail(ErrorCode::unavailable, "the daemon is stopping");
  try {
    Reservation room = uses_.gate.take_to_run(sandbox->tenant, sandbox->running_holding());
    co_await wake(sandbox, std::move(room));
  } catch (const Error& error) {
    co_return unflushed_because(error);
  }
  co_return "";
}

// Gets from a guest what should outlast it. Returns what went wrong, or nothing.
Task<std::string> Lifecycle::stop_guest(SandboxPtr sandbox, bool emergency) {
  if (before_stop_ && sandbox->vm) co_await before_stop_(sandbox, emergency);
  if (emergency || !sandbox->vm || !sandbox->volumes.has_lasting_writes()) co_return "";
  sandbox->vm->on_stop(nullptr);
  co_return co_await flush_volumes_for_good(sandbox->vm);
}

}  // namespace forkd::daemon
