#pragma once

#include <span>
#include <vector>

#include "proto/snapshot.pb.h"
#include "snapshot/format/index.h"
#include "snapshot/store/regions.h"

// A block is an aligned 2 MiB of a guest's memory. Where a cache keeps one in a huge page, a clone that writes nothing
// there maps all of it for the price of one small page.
namespace forkd::snapshot {

// The blocks of a root that its clones use much, and in which it stores enough to be worth the zeros. In rising order.
std::vector<uint32_t> choose_huge_blocks(const proto::WorkingSet& working_set, const Index& memory);

// Backs each of the blocks wholly with the root's cache, where that holds the right bytes and the delta has no part in
// it. Returns those blocks. Since only anonymous pages change hands, the caches need the same pages as before.
std::vector<uint32_t> cover_with_root(std::span<const uint32_t> blocks, std::span<const ContentRun> contents,
                                      std::vector<Region>& regions);

}  // namespace forkd::snapshot
