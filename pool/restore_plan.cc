#include "pool/restore_plan.h"

#include <algorithm>
#include <set>

#include "base/huge_pages.h"

namespace forkd::pool {
namespace {

using Pages = std::set<uint32_t>;

// Nothing if there are too many for a client to wait for, as when a host without userfaultfd has recorded each page's
// neighbours too.
Pages pages_in(const google::protobuf::RepeatedPtrField<proto::PageRun>& runs) {
  constexpr uint64_t most_pages = 4096;
  uint64_t count = 0;
  for (const proto::PageRun& run : runs) count += run.count();
  Pages pages;
  if (count > most_pages) return pages;
  for (const proto::PageRun& run : runs) {
    for (uint32_t offset = 0; offset < run.count(); ++offset) pages.insert(pages.end(), run.first() + offset);
  }
  return pages;
}

// Pages must come in rising order.
void add_page(proto::PageRuns& runs, uint32_t page) {
  const int last = runs.first_size() - 1;
  if (last >= 0 && runs.first(last) + runs.count(last) == page) return runs.set_count(last, runs.count(last) + 1);
  runs.add_first(page);
  runs.add_count(1);
}

// Follows a clone's mappings from one stage to the next. A wrong guess only costs the clone time.
class Mappings {
 public:
  explicit Mappings(std::span<const uint32_t> huge_blocks) : huge_blocks_(huge_blocks) {}

  proto::MapAhead add_stage(const Pages& reads, const Pages& writes) {
    proto::MapAhead stage;
    Pages wanted = reads;
    for (const uint32_t page : writes) {
      const uint32_t block = page / pages_per_huge_page;
      // A write undoes the mapping of a huge page, so what was read through that must be mapped again.
      const bool splits = mapped_blocks_.erase(block) != 0;
      if (splits) {
        wanted.insert(touched_.lower_bound(block * pages_per_huge_page),
                      touched_.lower_bound((block + 1) * pages_per_huge_page));
      }
      const bool is_mapped = splits || mapped_windows_.contains(page / fault_around_pages);
      add_page(is_huge(block) && !is_mapped ? *stage.mutable_direct_copies() : *stage.mutable_copies(), page);
      written_blocks_.insert(block);
      wanted.insert(page);
    }
    for (const uint32_t page : wanted) {
      const uint32_t block = page / pages_per_huge_page;
      if (is_huge(block) && !written_blocks_.contains(block)) {
        add_page(*stage.mutable_in_huge_pages(), page);
        if (mapped_blocks_.insert(block).second) add_page(*stage.mutable_huge_pages(), block * pages_per_huge_page);
      } else {
        add_page(*stage.mutable_small_pages(), page);
        if (!writes.contains(page)) mapped_windows_.insert(page / fault_around_pages);
      }
    }
    touched_.merge(wanted);
    return stage;
  }

 private:
  // Linux maps so many for a read of one.
  static constexpr uint32_t fault_around_pages = 16;

  bool is_huge(uint32_t block) const { return std::ranges::binary_search(huge_blocks_, block); }

  std::span<const uint32_t> huge_blocks_;
  std::set<uint32_t> written_blocks_;
  std::set<uint32_t> mapped_blocks_;
  std::set<uint32_t> mapped_windows_;
  Pages touched_;
};

}  // namespace

void plan_mapping_ahead(const proto::WorkingSet& working_set, std::span<const uint32_t> huge_blocks,
                        proto::RestorePlan& plan) {
  Mappings mappings(huge_blocks);
  *plan.mutable_for_fork() =
      mappings.add_stage(pages_in(working_set.fork_reads()), pages_in(working_set.fork_writes()));
  *plan.mutable_for_command() =
      mappings.add_stage(pages_in(working_set.command_reads()), pages_in(working_set.command_writes()));
}

}  // namespace forkd::pool
