#include "snapshot/store/regions.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/units.h"

namespace forkd::snapshot {
namespace {

constexpr size_t backings = 3;

// A zero page in a file costs a page of cache only if a guest touches it. A copy of a root page costs one for sure.
constexpr uint64_t zero_in_file_cost = 1;
constexpr uint64_t copy_cost = 16;
constexpr uint64_t impossible_cost = std::numeric_limits<uint64_t>::max() / 4;
// Even with regions to spare, one is not worth less than this.
constexpr uint64_t lowest_region_price = 32;
// A root copies nothing for it, so it keeps only gaps of some 2 MiB or more. This is one of the prices that the
// lowest rises through, as region_plan_version needs.
constexpr uint64_t lowest_root_region_price = 291;

// A child may copy this much of its root, or this share of it, to stay within the usual number of regions.
constexpr uint64_t tolerated_copy_pages = 4 * mib / page_bytes;
constexpr uint64_t tolerated_copy_divisor = 32;

struct RegionPlan {
  std::vector<Region> regions;
  uint64_t copied_pages = 0;
};

uint64_t cost_of(ContentRun run, Backing backing, bool has_delta) {
  if (backing == Backing::delta && !has_delta) return impossible_cost;
  switch (run.content) {
    case Content::zero:
      return backing == Backing::anonymous ? 0 : run.count * zero_in_file_cost;
    case Content::inherited:
      if (backing == Backing::anonymous) return impossible_cost;
      return backing == Backing::root ? 0 : run.count * copy_cost;
    case Content::cleared:
      if (backing == Backing::root) return impossible_cost;
      return backing == Backing::anonymous ? 0 : run.count * zero_in_file_cost;
    case Content::changed:
      break;
  }
  return backing == Backing::delta ? 0 : impossible_cost;
}

// The cheapest choice of a backing for each run, if each region costs `price`: a shortest path, run by run.
RegionPlan cheapest_plan(std::span<const ContentRun> runs, uint64_t price, bool has_delta) {
  std::vector<std::array<uint8_t, backings>> came_from(runs.size());
  std::array<uint64_t, backings> totals{};
  const auto best_so_far = [&] { return static_cast<uint8_t>(std::ranges::min_element(totals) - totals.begin()); };
  for (size_t i = 0; i < runs.size(); ++i) {
    const uint8_t best = best_so_far();
    const uint64_t switched = totals[best] + price;
    for (size_t backing = 0; backing < backings; ++backing) {
      came_from[i][backing] = totals[backing] <= switched ? backing : best;
      totals[backing] =
          std::min(totals[backing], switched) + cost_of(runs[i], static_cast<Backing>(backing), has_delta);
    }
  }

  RegionPlan plan;
  uint8_t chosen = best_so_far();
  for (size_t i = runs.size(); i-- > 0; chosen = came_from[i][chosen]) {
    const auto backing = static_cast<Backing>(chosen);
    if (plan.regions.empty() || plan.regions.back().backing != backing) plan.regions.push_back({0, 0, backing});
    plan.regions.back().count += runs[i].count;
    if (backing == Backing::delta && runs[i].content == Content::inherited) plan.copied_pages += runs[i].count;
  }
  std::ranges::reverse(plan.regions);
  for (size_t i = 1; i < plan.regions.size(); ++i) plan.regions[i].first = plan.regions[i - 1].end();
  return plan;
}

}  // namespace

std::vector<Region> plan_regions(std::span<const ContentRun> runs) {
  bool has_delta = false;
  uint64_t inherited_pages = 0;
  for (const ContentRun& run : runs) {
    has_delta = has_delta || run.content == Content::changed || run.content == Content::cleared;
    if (run.content == Content::inherited) inherited_pages += run.count;
  }
  const size_t wanted = has_delta ? usual_child_regions : max_root_regions;
  const uint64_t tolerated = std::max(tolerated_copy_pages, inherited_pages / tolerated_copy_divisor);

  // A higher price gives fewer regions and more copies. Raise it until there are few enough, or it copies too much.
  uint64_t price = has_delta ? lowest_region_price : lowest_root_region_price;
  RegionPlan plan = cheapest_plan(runs, price, has_delta);
  while (plan.regions.size() > wanted) {
    price += price / 4;
    RegionPlan fewer = cheapest_plan(runs, price, has_delta);
    if (fewer.copied_pages > std::max(tolerated, plan.copied_pages) && plan.regions.size() <= max_child_regions) break;
    plan = std::move(fewer);
  }
  return std::move(plan.regions);
}

}  // namespace forkd::snapshot
