#pragma once

#include "forkd/connection.h"
#include "forkd/sandbox_service.h"

namespace forkd::daemon {

// Maps the requests of proto/api.proto to the daemon's services.
class Api final : public Service {
 public:
  Api(const Executor& executor, Host& host) : host_(host), sandboxes_(executor, host) {}

  Task<> serve(CallPtr call, proto::Request request) override;
  void disconnected(uint64_t connection_number) override { sandboxes_.remove_owned_by(connection_number); }

 private:
  Task<proto::Reply> serve_sandbox(Call& call, const proto::Request& request);
  Task<proto::Reply> serve_host(const proto::Request& request);
  proto::Snapshot with_problem(proto::Snapshot snapshot) const;

  Host& host_;
  SandboxService sandboxes_;
};

}  // namespace forkd::daemon
