#include "forkd/sandbox/shutdown.h"

#include <spdlog/spdlog.h>

namespace forkd::daemon {
namespace {

// A removal can wait a minute and more for such a guest.
bool needs_guest_to_end(const Sandbox& sandbox) {
  return sandbox.volumes.has_lasting_writes() || sandbox.options.audit_changes();
}

// Returns why it is left running, if it was not to be.
Task<std::string> put_away(SandboxPtr sandbox, Lifecycle& lifecycle, OnStop on_stop) {
  SandboxState& state = sandbox->state;
  const auto runs = [&] { return sandbox->vm && !state.is(Phase::removing); };
  // A resume under way has the turn.
  if (state.is_on_disk()) co_await state.take_turn();
  // The next daemon removes a sandbox that was tied to a connection, and has the time to wait for its guest.
  const bool removes = on_stop == OnStop::remove || (sandbox->owner != 0 && !needs_guest_to_end(*sandbox));
  try {
    if (runs() && removes) {
      co_await lifecycle.remove(sandbox, proto::Sandbox::DAEMON, "the daemon stopped");
    } else if (runs() && on_stop == OnStop::pause) {
      co_await lifecycle.pause(sandbox, proto::Sandbox::DAEMON);
    }
  } catch (const std::exception& error) {
    if (runs()) co_return error.what();
  }
  // The next daemon would let it run on.
  if (sandbox->vm) co_await state.until_past(Phase::removing);
  co_return "";
}

// The disk's ledger serves them in this order, so that as many as possible fit.
std::vector<SandboxPtr> smallest_first(const std::vector<SandboxPtr>& sandboxes) {
  std::multimap<uint64_t, SandboxPtr> by_size;
  for (const SandboxPtr& sandbox : sandboxes) {
    sandbox->measure();
    by_size.emplace(sandbox->summary.lock()->pause_bytes(), sandbox);
  }
  std::vector<SandboxPtr> ordered;
  for (const auto& [bytes, sandbox] : by_size) ordered.push_back(sandbox);
  return ordered;
}

}  // namespace

Task<size_t> put_sandboxes_away(const Loops& loops, const Directory& directory, Lifecycle& lifecycle, OnStop on_stop) {
  lifecycle.close();
  // Whatever began before that, or before the creator was closed, now shows in the directory.
  co_await loops.call_on_each([] {});
  std::map<std::string, std::string> problems;
  // Each that goes frees disk and descriptors, which may be what another lacked.
  for (size_t failed_before = SIZE_MAX;; failed_before = problems.size()) {
    problems.clear();
    std::vector<SandboxPtr> sandboxes;
    co_await run_blocking([&] { sandboxes = smallest_first(directory.all()); });
    const Semaphore in_order(1);
    const std::function<Task<>(size_t)> step = [&](size_t index) -> Task<> {
      // Once the loop of the one before has answered, that one has joined the line for the disk.
      Semaphore::Permit first = co_await in_order.acquire();
      if (index > 0) co_await call_on(loops[sandboxes[index - 1]->loop], [] {});
      first.reset();
      const SandboxPtr& sandbox = sandboxes[index];
      std::string problem = co_await run_on(loops[sandbox->loop], put_away(sandbox, lifecycle, on_stop));
      if (!problem.empty()) problems[sandbox->id] = std::move(problem);
    };
    co_await run_at_once(sandboxes.size(), SIZE_MAX, step);
    if (problems.empty() || problems.size() >= failed_before) break;
  }
  for (const auto& [id, problem] : problems) {
    spdlog::error("sandbox {} cannot be paused, and is left running for the next daemon: {}", id, problem);
  }
  co_return problems.size();
}

}  // namespace forkd::daemon
