#pragma once

#include "forkd/api/events.h"
#include "forkd/audit/service.h"
#include "forkd/fleet/node/port.h"
#include "forkd/fleet/node/puller.h"
#include "forkd/network/service.h"
#include "forkd/rpc/connection.h"
#include "forkd/sandbox/creator.h"
#include "forkd/sandbox/monitor.h"
#include "forkd/sandbox/timeouts.h"
#include "forkd/snapshots/transfers.h"

namespace forkd::daemon {

// Maps the requests of proto/api.proto to the daemon's services, which it owns.
class Api final : public Service {
 public:
  // Takes over the sandboxes of the last daemon.
  explicit Api(Host& host);

  Task<> serve(CallPtr call, proto::Request request) override;
  void disconnected(uint64_t connection_number) override;

  void report_to(fleet::SharedNodeState node_state);

  // Refuses all further calls, and does with the sandboxes what `on_stop` says. Returns whether that worked for all.
  Task<bool> wind_down(OnStop on_stop);

 private:
  // Throws if the peer is unknown, or may not make this request under its token.
  Tenant& identify(const Peer& peer, const proto::Request& request);
  Task<> serve_job(CallPtr call, Tenant& caller, const proto::CreateRequest& request);
  Task<proto::Reply> serve_sandbox(Call& call, Tenant& caller, const proto::Request& request);
  Task<proto::Reply> serve_snapshot(Call& call, const Tenant& caller, const proto::Request& request);
  Task<proto::Reply> serve_host(const Tenant& caller, const proto::Request& request);
  proto::Status status_for(const Tenant& caller) const;

  Host& host_;
  SandboxTable table_{host_.journal};
  SnapshotService snapshots_{host_};
  TransferService transfers_{host_, table_, snapshots_};
  Lifecycle lifecycle_{host_, table_, snapshots_};
  Creator creator_{host_, table_, snapshots_, lifecycle_};
  network::Service network_{host_, table_, lifecycle_};
  audit::Service audit_{host_, table_, lifecycle_, network_};
  Events events_{table_, host_.tenants};
  Timeouts timeouts_{host_.executor, table_, lifecycle_};
  Monitor monitor_{host_, table_, lifecycle_};
  // Of all connections, for wind_down() to end. It leaves out commands, which can outlast the daemon.
  std::set<CallPtr> open_calls_;
  fleet::Puller puller_{host_, snapshots_};
  bool stopping_ = false;
};

}  // namespace forkd::daemon
