#pragma once

#include "base/async/workers.h"
#include "pool/launcher.h"

namespace forkd::pool {

// Forks the snapshot, and notes the pages that the clone touches up to its first answer, then for its first command,
// and then while it runs `warm_up`, if that has an argv. A warm-up that fails is an error.
Task<proto::WorkingSet> record_working_set(Launcher& launcher, Workers& workers, SnapshotPtr snapshot,
                                           std::string group, proto::Command warm_up);

}  // namespace forkd::pool
