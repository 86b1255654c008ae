#include "client/audit.h"

#include "client/open_call.h"

namespace forkd::client {

void read_audit_log(Connection& connection, const proto::AuditRequest& request,
                    const std::function<void(const std::string&)>& take) {
  proto::Request first;
  *first.mutable_audit() = request;
  for (OpenCall call(connection, std::move(first)); !call.ended();) {
    const proto::Reply reply = call.receive();
    for (const std::string& line : reply.audit().lines()) take(line);
  }
}

}  // namespace forkd::client
