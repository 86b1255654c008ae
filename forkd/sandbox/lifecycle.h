#pragma once

#include "forkd/host/disk_quota.h"
#include "forkd/sandbox/editor.h"

namespace forkd::daemon {

// Whether the daemon paused a sandbox for its own sake. Its next use then resumes it.
constexpr bool wakes_on_use(proto::Sandbox::Cause cause) {
  return cause == proto::Sandbox::MEMORY || cause == proto::Sandbox::DAEMON;
}

// Pauses, resumes and removes sandboxes. Call it on the sandbox's loop. pausing.cc has the way to the disk.
class Lifecycle {
 public:
  struct Uses {
    SandboxTable& table;
    Editor& editor;
    const Pins& pins;
    Gate& gate;
    DiskLedger& disk;
    DiskQuota& quota;
    pool::Launcher& launcher;
    std::string volumes_folder;
  };
  explicit Lifecycle(Uses uses) : uses_(std::move(uses)) {}

  // The hook runs before a running sandbox is paused or removed. If that is `urgent`, it must not wait.
  using StopHook = std::function<Task<>(SandboxPtr, bool urgent)>;
  void before_stop(StopHook hook) { before_stop_ = std::move(hook); }

  // For each call that needs the guest. Resumes a sandbox that the daemon paused of its own accord, or that
  // has `resume_on_use`.
  Task<std::shared_ptr<pool::Vm>> use(Call& call, SandboxPtr sandbox);

  // Each does nothing if the sandbox is in that state already.
  //
  // A pause gives the guest a moment to get ready, unless it is `urgent`, and needs nothing from it. If a pause fails,
  // the sandbox carries on, unless its time has run out: then it is frozen.
  Task<> pause(SandboxPtr sandbox, proto::Sandbox::Cause cause, bool urgent = false);
  Task<> resume(Call& call, SandboxPtr sandbox);

  Task<> remove(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason);

  // No resume begins from now on. Any thread may call it.
  void close() { closed_ = true; }

 private:
  // One attempt to pause a sandbox.
  struct Pause {
    SandboxPtr sandbox;
    proto::Sandbox::Cause cause;
    Spender spender;
    bool urgent = false;
    bool halted = false;  // Its vCPUs stand still.
  };
  Task<SandboxState::Turn> turn_to_pause(SandboxPtr sandbox, proto::Sandbox::Cause cause, bool urgent);
  Task<> put_on_disk(Pause& pause);
  Task<> store_halted(const Pause& pause);

  // Gives a paused sandbox a VM again, in `room`.
  Task<> wake(SandboxPtr sandbox, Reservation room);
  Task<std::string> wake_to_flush(SandboxPtr sandbox);
  Task<std::string> stop_guest(SandboxPtr sandbox, bool emergency);

  const Uses uses_;
  StopHook before_stop_;
  std::atomic<bool> closed_ = false;
};

// For a call that needs the guest. Throws unless it can run.
const std::shared_ptr<pool::Vm>& awake_vm(const Sandbox& sandbox);
// Throws if the sandbox is neither paused nor in memory.
bool is_still_paused(const Sandbox& sandbox);

}  // namespace forkd::daemon
