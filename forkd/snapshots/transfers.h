#pragma once

#include <map>

#include "base/async/semaphore.h"
#include "forkd/host/disk_quota.h"
#include "forkd/rpc/call.h"
#include "forkd/snapshots/service.h"

namespace forkd::daemon {

// Streams snapshots to and from clients, who deal with registries and files. See proto/transfer.proto. It belongs
// to the home loop.
class TransferService {
 public:
  struct Uses {
    SnapshotService& snapshots;
    snapshot::Store& store;
    Workers& workers;
    DiskQuota& quota;
    const pool::Launcher& launcher;
  };
  explicit TransferService(const Uses& uses) : uses_(uses) {}

  // Takes `export_snapshot` and `import_snapshot`, and finishes the call.
  Task<> serve(Call& call, const Tenant& caller, const proto::Request& request);

 private:
  struct UnderWay {
    size_t transfers = 0;
    uint64_t incoming_bytes = 0;  // Which no quota counts yet.
  };

  Task<> send(Call& call, const Tenant& caller, const proto::ExportSnapshotRequest& request);
  Task<> receive(Call& call, const Tenant& caller, const proto::ImportSnapshotRequest& request);
  void require_runnable(const proto::SnapshotDescription& description, const std::string& name) const;
  Task<> require_room(const Tenant& caller, uint64_t bytes);
  Task<> run_long(Call& call, std::function<void()> job);

  const Uses uses_;
  std::map<const Tenant*, UnderWay> under_way_;
  Semaphore long_jobs_{1};  // Reading whole layers takes a worker for long.
};

}  // namespace forkd::daemon
