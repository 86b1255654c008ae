#pragma once

#include "tools/builder/build_sandbox.h"

// From a freshly booted sandbox to a golden snapshot.
namespace forkd::builder {

// The warm-up for a build that names none. It runs whichever of the usual programs the image has. Files that it
// reads end up in memory that all clones share.
std::vector<std::string> default_warm_up();

// Starts the services, waits until they are ready and warms up. Then commits the sandbox with its working set: under
// `name`, or as a draft if that is empty.
proto::Snapshot start_and_commit(const BuildSandbox& sandbox, const proto::Startup& startup, const std::string& name,
                                 const Options& options);

// Throws unless two forks start, as a user's would, and pass every check.
void check_in_two_forks(client::Client& client, const std::string& snapshot_id, const proto::Startup& startup,
                        const Options& options);

}  // namespace forkd::builder
