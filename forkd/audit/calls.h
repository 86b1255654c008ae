#pragma once

#include "forkd/audit/trail.h"

// Turns clients' calls into records, by watching what passes. `by` is the caller's tenant.
namespace forkd::audit {

// The command has the sandbox's defaults under it.
void record_command(daemon::Call& call, const TrailPtr& trail, const std::string& by, const proto::Command& command);

// The sandbox that the request works in. Null for those that make, end or only describe one, and for all others.
const std::string* sandbox_of(const proto::Request& request);
// For those requests. It leaves `exec` to record_command().
void record_sandbox_call(daemon::Call& call, const TrailPtr& trail, const std::string& by,
                         const proto::Request& request);

// Records a request that changes a snapshot, a volume or a key, or copies one out. It ignores any other.
void record_host_call(daemon::Call& call, Log& log, const std::string& by, const proto::Request& request);

}  // namespace forkd::audit
