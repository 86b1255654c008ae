#pragma once

#include "base/async/semaphore.h"
#include "forkd/network/service.h"
#include "forkd/rpc/call_table.h"

namespace forkd::audit {

class Log;
class Trail;

// Keeps the audit log of all that sandboxes and their clients do, and serves it. If the settings turn the log off,
// nothing here has any effect.
class Service {
 public:
  Service(daemon::Host& host, daemon::SandboxTable& table, daemon::Lifecycle& lifecycle, network::Service& network);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  // For each request, before it is served. Records the call if it is of a kind that gets records. Holds back new work
  // while the log is behind, and refuses it if the log cannot be written.
  Task<> admit(daemon::Call& call, const daemon::Tenant& caller, const proto::Request& request,
               const daemon::CallKind& kind);
  // For `exec`, once the command has its defaults.
  void follow_command(daemon::Call& call, const daemon::Tenant& caller, const daemon::Sandbox& sandbox,
                      const proto::Command& command);

  Task<> serve(daemon::CallPtr call, const daemon::Tenant& caller, proto::AuditRequest request);
  Task<> close();

 private:
  // Null once the sandbox has ended.
  std::shared_ptr<Trail> trail_of(const daemon::Sandbox& sandbox) const;
  void record_event(proto::Event::Kind kind, const daemon::SandboxPtr& sandbox);
  void record_decision(const network::Decision& decision);
  Task<> pace_connection(daemon::SandboxPtr sandbox);
  Task<> before_stop(daemon::SandboxPtr sandbox, bool urgent);

  daemon::Host& host_;
  daemon::SandboxTable& table_;
  std::unique_ptr<Log> log_;
  std::map<std::string, std::shared_ptr<Trail>> trails_;
  Semaphore readers_{2};
};

}  // namespace forkd::audit
