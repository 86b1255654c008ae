#pragma once

#include <span>

#include "proto/snapshot.pb.h"
#include "proto/vmm.pb.h"

namespace forkd::pool {

// Fills in what a VMM maps ahead of a fork and of its first command. `huge_blocks` are Snapshot::huge_blocks().
void plan_mapping_ahead(const proto::WorkingSet& working_set, std::span<const uint32_t> huge_blocks,
                        proto::RestorePlan& plan);

}  // namespace forkd::pool
