#include "forkd/sandbox/shutdown.h"

#include <spdlog/spdlog.h>

namespace forkd::daemon {
namespace {

using Problems = std::map<std::string, std::string>;

// A removal can wait a minute and more for such a guest.
bool needs_guest_to_end(const Sandbox& sandbox) {
  return sandbox.volumes.has_lasting_writes() || sandbox.options.audit_changes();
}

Task<> put_away(SandboxPtr sandbox, Lifecycle& lifecycle, OnStop on_stop, Problems& problems) {
  // A resume under way has the turn.
  if (sandbox->state() == proto::Sandbox::PAUSED) co_await sandbox->turn.acquire();
  // The next daemon removes a sandbox that was tied to a connection, and has the time to wait for its guest.
  const bool removes = on_stop == OnStop::remove || (sandbox->owner != 0 && !needs_guest_to_end(*sandbox));
  try {
    if (sandbox->vm && !sandbox->removed && removes) {
      co_await lifecycle.remove(sandbox, proto::Sandbox::DAEMON, "the daemon stopped");
    } else if (sandbox->vm && !sandbox->removed && on_stop == OnStop::pause) {
      co_await lifecycle.pause(sandbox, proto::Sandbox::DAEMON);
    }
  } catch (const std::exception& error) {
    if (sandbox->vm && !sandbox->removed) problems[sandbox->id()] = error.what();
  }
  // The next daemon would let it run on.
  while (sandbox->removed && sandbox->vm) co_await sleep_for(std::chrono::milliseconds(10));
}

// The disk's ledger serves them in this order, so that as many as possible fit. The paused ones come last.
std::vector<SandboxPtr> smallest_first(const SandboxTable& table) {
  std::vector<SandboxPtr> sandboxes = table.running();
  for (const SandboxPtr& sandbox : sandboxes) sandbox->measure();
  std::ranges::sort(sandboxes, {}, &Sandbox::pause_bytes);
  for (const auto& [id, sandbox] : table.living()) {
    if (sandbox->state() == proto::Sandbox::PAUSED) sandboxes.push_back(sandbox);
  }
  return sandboxes;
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
  Problems problems;
  // Each that goes frees disk and descriptors, which may be what another lacked.
  for (size_t failed_before = SIZE_MAX;; failed_before = problems.size()) {
    problems.clear();
    const std::vector<SandboxPtr> sandboxes = smallest_first(table);
    const std::function<Task<>(size_t)> step = [&](size_t index) {
      return put_away(sandboxes[index], lifecycle, on_stop, problems);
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
