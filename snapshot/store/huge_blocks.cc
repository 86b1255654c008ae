#include "snapshot/store/huge_blocks.h"

#include <algorithm>

#include "base/huge_pages.h"
#include "snapshot/format/description.h"

namespace forkd::snapshot {
namespace {

constexpr uint64_t min_used_pages = 4;
// So a huge page is at most four times as large as what it replaces.
constexpr uint64_t min_stored_pages = pages_per_huge_page / 4;

// Counts pages by block. Those in a last, short block are left out.
class BlockCounts {
 public:
  explicit BlockCounts(uint64_t pages) : counts_(pages / pages_per_huge_page) {}

  void add(uint64_t first, uint64_t count) {
    const uint64_t end = std::min(first + count, counts_.size() * pages_per_huge_page);
    for (uint64_t page = first; page < end;) {
      const uint64_t block = page / pages_per_huge_page;
      const uint64_t next = std::min(end, (block + 1) * pages_per_huge_page);
      counts_[block] += next - std::exchange(page, next);
    }
  }
  uint64_t in(size_t block) const { return counts_[block]; }
  size_t blocks() const { return counts_.size(); }

 private:
  std::vector<uint64_t> counts_;
};

void append(std::vector<Region>& regions, uint32_t count, Backing backing) {
  if (regions.empty() || regions.back().backing != backing) {
    regions.push_back({regions.empty() ? 0 : regions.back().end(), 0, backing});
  }
  regions.back().count += count;
}

}  // namespace

std::vector<uint32_t> choose_huge_blocks(const proto::WorkingSet& working_set, const Index& memory) {
  BlockCounts used(memory.pages), stored(memory.pages);
  for (const auto* runs : parts_of(working_set)) {
    for (const proto::PageRun& run : *runs) used.add(run.first(), run.count());
  }
  for (const Extent& extent : memory.extents) stored.add(extent.first, extent.count);
  std::vector<uint32_t> blocks;
  for (uint32_t block = 0; block < used.blocks(); ++block) {
    if (used.in(block) >= min_used_pages && stored.in(block) >= min_stored_pages) blocks.push_back(block);
  }
  return blocks;
}

std::vector<uint32_t> cover_with_root(std::span<const uint32_t> blocks, std::span<const ContentRun> contents,
                                      std::vector<Region>& regions) {
  if (blocks.empty()) return {};
  BlockCounts others(regions.back().end());
  for (uint64_t page = 0; const ContentRun& run : contents) {
    if (run.content == Content::cleared) others.add(page, run.count);
    page += run.count;
  }
  for (const Region& region : regions) {
    if (region.backing == Backing::delta) others.add(region.first, region.count);
  }
  std::vector<uint32_t> covered;
  std::ranges::copy_if(blocks, std::back_inserter(covered), [&](uint32_t block) { return others.in(block) == 0; });

  for (const Region& region : std::exchange(regions, {})) {
    for (uint32_t page = region.first; page < region.end();) {
      const uint32_t block = page / pages_per_huge_page;
      const uint32_t next = std::min(region.end(), (block + 1) * pages_per_huge_page);
      append(regions, next - page, std::ranges::binary_search(covered, block) ? Backing::root : region.backing);
      page = next;
    }
  }
  return covered;
}

}  // namespace forkd::snapshot
