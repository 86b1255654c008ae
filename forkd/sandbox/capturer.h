#pragma once

#include "forkd/sandbox/lifecycle.h"
#include "forkd/snapshots/service.h"
#include "pool/capture.h"

namespace forkd::daemon {

// Makes snapshots of sandboxes that carry on. Call it on the sandbox's loop.
class Capturer {
 public:
  struct Uses {
    Lifecycle& lifecycle;
    SnapshotService& snapshots;
    Gate& gate;
    DiskLedger& disk;
    DiskQuota& quota;
    pool::Launcher& launcher;
    snapshot::Store& store;
    Workers& workers;
    std::string volumes_folder;
  };
  explicit Capturer(Uses uses) : uses_(std::move(uses)) {}

  // A snapshot without a name, charged to `payer`. If `copies` is given, it gets the sandbox's writable volumes as they
  // are at the same instant.
  Task<pool::SnapshotPtr> capture(Call& call, const Tenant& payer, SandboxPtr sandbox,
                                  const volumes::Attachment* copies = nullptr, pool::CaptureOptions options = {});
  Task<proto::Snapshot> commit(Call& call, const Tenant& caller, SandboxPtr sandbox,
                               const proto::CommitRequest& request);

 private:
  Task<pool::Captured> capture_with_volumes(SandboxPtr sandbox, const volumes::Attachment& copies,
                                            pool::CaptureOptions options);
  Task<pool::SnapshotPtr> add_working_set(Call& call, const Tenant& caller, SandboxPtr sandbox,
                                          pool::SnapshotPtr snapshot, proto::Command warm_up);

  const Uses uses_;
  KeyedMutex tracers_;  // By sandbox.
};

}  // namespace forkd::daemon
