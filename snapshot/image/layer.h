#pragma once

#include <cstdint>

#include "snapshot/image/manifest.h"
#include "snapshot/image/tree_writer.h"

namespace forkd::image {

// Puts a layer on top of the tree, as "Applying changesets" in the OCI image specification says, and checks its
// digests. `added` sees each entry that is not a whiteout. A tar archive of more than `max_bytes` is refused.
void apply_layer(const Layer& layer, TreeWriter& tree, uint64_t max_bytes, const EntryVisitor& added);

}  // namespace forkd::image
