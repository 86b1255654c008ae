#pragma once

#include <map>

#include "base/async/semaphore.h"
#include "forkd/rpc/call.h"
#include "forkd/sandbox/table.h"
#include "forkd/snapshots/service.h"

namespace forkd::daemon {

// Streams snapshots to and from clients, who deal with registries and files. See proto/transfer.proto.
class TransferService {
 public:
  TransferService(Host& host, const SandboxTable& table, SnapshotService& snapshots)
      : host_(host), table_(table), snapshots_(snapshots) {}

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

  Host& host_;
  const SandboxTable& table_;
  SnapshotService& snapshots_;
  std::map<const Tenant*, UnderWay> under_way_;
  Semaphore long_jobs_{1};  // Reading whole layers takes a worker for long.
};

}  // namespace forkd::daemon
