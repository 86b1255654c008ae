#pragma once

#include "forkd/sandbox/table.h"
#include "forkd/snapshots/service.h"
#include "pool/capture.h"

namespace forkd::daemon {

// Whether the daemon paused a sandbox for its own sake. Its next use then resumes it.
constexpr bool wakes_on_use(proto::Sandbox::Cause cause) {
  return cause == proto::Sandbox::MEMORY || cause == proto::Sandbox::DAEMON;
}

// What happens to a sandbox once it exists. pausing.cc has the way to the disk and back.
class Lifecycle {
 public:
  Lifecycle(Host& host, SandboxTable& table, SnapshotService& snapshots)
      : host_(host), table_(table), snapshots_(snapshots) {}

  // The hook runs before a running sandbox is paused or removed. If that is `urgent`, it must not wait.
  using StopHook = std::function<Task<>(SandboxPtr, bool urgent)>;
  void before_stop(StopHook hook) { before_stop_ = std::move(hook); }

  // For each call that needs the guest. Resumes a sandbox that the daemon paused of its own accord, or that
  // has `resume_on_use`.
  Task<std::shared_ptr<pool::Vm>> use(Call& call, SandboxPtr sandbox);

  // A snapshot without a name, charged to `payer`. The sandbox carries on.
  // If `copies` is given, it gets the sandbox's writable volumes as they are at the same instant.
  Task<pool::SnapshotPtr> capture(Call& call, const Tenant& payer, SandboxPtr sandbox,
                                  const volumes::Attachment* copies = nullptr, pool::CaptureOptions options = {});
  Task<proto::Snapshot> commit(Call& call, const Tenant& caller, const proto::CommitRequest& request);
  Task<> update(SandboxPtr sandbox, const proto::UpdateRequest& request);

  // Each does nothing if the sandbox is in that state already.
  //
  // A pause gives the guest a moment to get ready, unless it is `urgent`, and needs nothing from it. If a pause fails,
  // the sandbox carries on, unless its time has run out: then it stays halted.
  Task<> pause(SandboxPtr sandbox, proto::Sandbox::Cause cause, bool urgent = false);
  Task<> resume(Call& call, SandboxPtr sandbox);

  Task<> remove(SandboxPtr sandbox, proto::Sandbox::Cause cause, std::string reason);

  // No resume begins from now on.
  void close() { closed_ = true; }

 private:
  Task<pool::Captured> capture_with_volumes(SandboxPtr sandbox, const volumes::Attachment& copies,
                                            pool::CaptureOptions options);
  Task<> put_on_disk(SandboxPtr sandbox, proto::Sandbox::Cause cause, Spender spender, bool urgent);
  Task<> store_halted(SandboxPtr sandbox, proto::Sandbox::Cause cause, Spender spender);
  static void end_halt(Sandbox& sandbox);
  // Gives a paused sandbox a VM again, in `room`.
  Task<> wake(SandboxPtr sandbox, Reservation room);
  Task<> pin(const Sandbox& sandbox, pool::SnapshotPtr snapshot, proto::SandboxRecord record);
  Task<pool::SnapshotPtr> open_paused(const Sandbox& sandbox);

  Host& host_;
  SandboxTable& table_;
  SnapshotService& snapshots_;
  StopHook before_stop_;
  bool closed_ = false;
};

}  // namespace forkd::daemon
