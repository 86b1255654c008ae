#include "forkd/shutdown.h"

#include <spdlog/spdlog.h>

namespace forkd::daemon {
namespace {

using Problems = std::map<std::string, std::string>;

// A removal can wait a minute for such a guest.
bool needs_guest_to_end(const Sandbox& sandbox) {
  return sandbox.volumes.has_writable() || sandbox.options.audit_changes();
}

Task<bool> answers_soon(std::shared_ptr<pool::Vm> vm) {
  try {
    const auto frozen = pool::freeze(*vm);
    co_return co_await frozen.comes_by(Clock::now() + pool::agent_patience);
  } catch (const Error&) {
    co_return false;
  }
}

Task<> put_away(SandboxPtr sandbox, Lifecycle& lifecycle, OnStop on_stop, Problems& problems) {
  if (!sandbox->vm) co_return;
  bool removes = on_stop == OnStop::remove || sandbox->owner != 0;
  // The next daemon removes a sandbox that was tied to a connection, and has the time to wait for its guest.
  if (removes && on_stop != OnStop::remove && needs_guest_to_end(*sandbox))
    removes = co_await answers_soon(sandbox->vm);
  if (removes) co_return co_await lifecycle.remove(sandbox, proto::Sandbox::DAEMON, "the daemon stopped");
  if (on_stop == OnStop::keep || sandbox->removed || !sandbox->vm) co_return;

  try {
    co_await lifecycle.pause(sandbox, proto::Sandbox::DAEMON);
  } catch (const std::exception& error) {
    if (sandbox->vm && !sandbox->removed) problems[sandbox->id()] = error.what();
  }
}

}  // namespace

uint64_t bytes_to_pause_all(const SandboxTable& table) {
  uint64_t bytes = 0, most_written_bytes = 0;
  for (const auto& [id, sandbox] : table.living()) {
    if (!sandbox->vm || sandbox->owner != 0) continue;
    // What a guest has written to its disk is there twice only until its pause has ended.
    const uint64_t written = sandbox->description.written_disk_bytes();
    bytes += sandbox->pause_bytes() - written;
    most_written_bytes = std::max(most_written_bytes, written);
  }
  return bytes + most_written_bytes;
}

Task<size_t> put_sandboxes_away(SandboxTable& table, Lifecycle& lifecycle, OnStop on_stop) {
  lifecycle.close();
  for (const auto& [id, sandbox] : SandboxTable::Sandboxes(table.living())) {
    // A resume under way has the turn.
    if (sandbox->state() == proto::Sandbox::PAUSED) co_await sandbox->turn.enter();
  }

  Problems problems;
  std::vector<SandboxPtr> running = table.running();
  // Each that goes frees disk and descriptors, which may be what another lacked.
  for (size_t before = SIZE_MAX; running.size() < before; running = table.running()) {
    before = running.size();
    problems.clear();
    for (const SandboxPtr& sandbox : running) sandbox->measure();
    // The disk's ledger serves them in this order, so that as many as possible fit.
    std::ranges::sort(running, {}, &Sandbox::pause_bytes);
    const std::function<Task<>(size_t)> step = [&](size_t index) {
      return put_away(running[index], lifecycle, on_stop, problems);
    };
    co_await run_at_once(running.size(), SIZE_MAX, step);
  }
  for (const auto& [id, problem] : problems) {
    spdlog::error("sandbox {} cannot be paused, and is left running for the next daemon: {}", id, problem);
  }
  co_return problems.size();
}

}  // namespace forkd::daemon
