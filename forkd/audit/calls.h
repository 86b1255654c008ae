#pragma once

#include "forkd/audit/trail.h"
#include "forkd/rpc/call_table.h"

// Turns clients' calls into records, by watching what passes. `by` is the caller's tenant.
namespace forkd::audit {

// The command has the sandbox's defaults under it.
void record_command(daemon::Call& call, const TrailPtr& trail, const std::string& by, const proto::Command& command);

// Each records a call as the table of calls says. The first is for one that works on a sandbox, and leaves `exec` to
// record_command().
void record_sandbox_call(daemon::Call& call, const TrailPtr& trail, const std::string& by,
                         const proto::Request& request, const daemon::CallKind& kind);
void record_host_call(daemon::Call& call, Log& log, const std::string& by, const daemon::CallKind& kind);

}  // namespace forkd::audit
