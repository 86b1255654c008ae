#pragma once

#include "forkd/host.h"

namespace forkd::daemon {

// Fills what a request's options leave open from its snapshot's defaults. Throws if this host refuses the result.
void apply_sandbox_defaults(const proto::SnapshotDescription& snapshot, const Host& host,
                            proto::SandboxOptions& options);

}  // namespace forkd::daemon
