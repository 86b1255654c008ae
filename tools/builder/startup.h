#pragma once

#include "tools/builder/workshop.h"

// From a freshly booted sandbox to a golden snapshot.
namespace forkd::builder {

// Starts the services, waits until they are ready and warms up. Then commits the sandbox with its working set: under
// `name`, or as a draft if that is empty.
proto::Snapshot start_and_commit(const Workshop& workshop, const proto::Startup& startup, const std::string& name,
                                 const Options& options);

// The quality gate. Throws unless two forks start, as a user's would, and pass every check.
void check_in_two_forks(client::Client& client, const std::string& snapshot_id, const proto::Startup& startup,
                        const Options& options);

}  // namespace forkd::builder
