#pragma once

#include <functional>
#include <string>

#include "client/connection.h"

namespace forkd::client {

// Passes each record of the audit log that the request asks for to `take`, as a line of JSON without its newline.
void read_audit_log(Connection& connection, const proto::AuditRequest& request,
                    const std::function<void(const std::string&)>& take);

}  // namespace forkd::client
