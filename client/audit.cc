#include "client/audit.h"

namespace forkd::client {

void read_audit_log(Connection& connection, const proto::AuditRequest& request,
                    const std::function<void(const std::string&)>& take) {
  proto::Request call;
  *call.mutable_audit() = request;
  const uint64_t id = connection.start(std::move(call));
  for (bool last = false; !last;) {
    const proto::Reply reply = connection.receive(id);
    throw_if_error(reply);
    last = reply.last();
    try {
      for (const std::string& line : reply.audit().lines()) take(line);
    } catch (...) {
      if (!last) connection.abandon(id);
      throw;
    }
  }
}

}  // namespace forkd::client
