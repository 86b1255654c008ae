#pragma once

#include "forkd/allowlist/settings.h"
#include "pool/cgroups.h"
#include "proto/api.pb.h"
#include "proto/snapshot.pb.h"

// Where a sandbox's options come from, and which are valid.
namespace forkd::daemon {

// Throws if the options are malformed, too large, or more than this host can honour.
void check_options(const proto::SandboxOptions& options, const pool::Cgroups& cgroups);
// Copies the options that clients get to see.
void describe_options(const proto::SandboxOptions& options, proto::Sandbox& description);

// Fills in what the request leaves open from the snapshot's defaults. Throws if those are refused.
void apply_sandbox_defaults(const proto::SnapshotDescription& snapshot, const network::Settings& network,
                            const pool::Cgroups& cgroups, proto::SandboxOptions& options);
void apply_update(const proto::UpdateRequest& request, proto::SandboxOptions& options);
// Turns a parent's options into those of its branch.
void apply_branch_options(const proto::SandboxOptions& requested, proto::SandboxOptions& parents);

}  // namespace forkd::daemon
