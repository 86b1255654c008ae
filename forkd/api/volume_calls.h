#pragma once

#include "forkd/host/host.h"
#include "forkd/sandbox/table.h"

// The calls that create, list, remove, export and import volumes.
namespace forkd::volumes {

bool is_volume_call(const proto::Request& request);
Task<> serve_volume_call(daemon::Host& host, const daemon::SandboxTable& table, daemon::Call& call,
                         const daemon::Tenant& caller, const proto::Request& request);

}  // namespace forkd::volumes
