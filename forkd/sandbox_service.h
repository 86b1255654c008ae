#pragma once

#include "forkd/call.h"
#include "forkd/host.h"
#include "forkd/sandbox_table.h"

namespace forkd::daemon {

// The life of sandboxes, from their creation to their removal.
//
// A method that makes sandboxes takes the call that asks for them. If that has ended by the time they are ready,
// nobody would learn their IDs, so they are dropped.
class SandboxService {
 public:
  static constexpr uint32_t max_branches = 1000;

  // Finds the sandboxes that were paused when the daemon last stopped.
  SandboxService(Executor executor, Host& host);

  const SandboxTable& table() const { return table_; }

  Task<SandboxPtr> create(const Call& call, const proto::CreateRequest& request);
  Task<SandboxPtr> boot(Call& call, const proto::BootRequest& request);
  Task<std::vector<SandboxPtr>> branch(const Call& call, const proto::BranchRequest& request);
  Task<proto::Snapshot> commit(const proto::CommitRequest& request);

  // Each does nothing if the sandbox is in that state already.
  Task<> pause(SandboxPtr sandbox);
  Task<> resume(SandboxPtr sandbox);

  Task<> remove(SandboxPtr sandbox);
  void remove_owned_by(uint64_t connection_number);

 private:
  SandboxPtr enrol(const Call& call, pool::Launched launched, pool::SnapshotPtr base, const std::string& snapshot_name,
                   proto::SandboxOptions options);
  Task<pool::SnapshotPtr> capture_running(Sandbox& sandbox);

  Executor executor_;
  Host& host_;
  SandboxTable table_;
};

}  // namespace forkd::daemon
