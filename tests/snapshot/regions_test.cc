#include "snapshot/store/regions.h"

#include <catch2/catch.hpp>
#include <random>

namespace forkd::test {

using namespace snapshot;

namespace {

// Checks that the regions cover the runs and show each its contents. Returns how many root pages they copy.
uint64_t copied_pages(const std::vector<ContentRun>& runs, const std::vector<Region>& regions) {
  uint64_t copied = 0;
  uint32_t page = 0;
  size_t next = 0;
  bool right = true;
  for (const Region& region : regions) {
    right = right && region.first == page && region.count > 0;
    for (; page < region.end(); ++next) {
      const auto [count, content] = runs.at(next);
      if (region.backing == Backing::root) right = right && (content == Content::zero || content == Content::inherited);
      if (region.backing == Backing::anonymous)
        right = right && (content == Content::zero || content == Content::cleared);
      if (region.backing == Backing::delta && content == Content::inherited) copied += count;
      page += count;
    }
    right = right && page == region.end();
  }
  CHECK(right);
  CHECK(next == runs.size());
  return copied;
}

}  // namespace

TEST_CASE("a root's largest runs of zeros are anonymous, within the bound") {
  std::vector<ContentRun> runs;
  for (uint32_t i = 1; i <= 200; ++i) runs.insert(runs.end(), {{10, Content::inherited}, {i * i, Content::zero}});
  const auto regions = plan_regions(runs);
  CHECK(copied_pages(runs, regions) == 0);
  CHECK(regions.size() <= max_root_regions);
  CHECK(regions.back().backing == Backing::anonymous);
  CHECK(std::ranges::count(regions, Backing::delta, &Region::backing) == 0);
}

TEST_CASE("a child merges its small gaps and not its large ones") {
  std::vector<ContentRun> runs;
  for (int cluster = 0; cluster < 10; ++cluster) {
    for (int i = 0; i < 10; ++i) runs.insert(runs.end(), {{1, Content::changed}, {8, Content::inherited}});
    runs.back().count = 10000;
  }
  const auto regions = plan_regions(runs);
  CHECK(regions.size() <= usual_child_regions);
  CHECK(copied_pages(runs, regions) <= 10 * 9 * 8);
}

TEST_CASE("a child with scattered changes gets more regions rather than a copy of its root") {
  std::vector<ContentRun> runs;
  for (int i = 0; i < 300; ++i) runs.insert(runs.end(), {{1, Content::changed}, {500, Content::inherited}});
  const auto regions = plan_regions(runs);
  CHECK(regions.size() == runs.size());
  CHECK(copied_pages(runs, regions) == 0);
}

TEST_CASE("any memory gets a right and bounded plan") {
  std::mt19937 random(GENERATE(range(0U, 20U)));
  std::vector<ContentRun> runs(1 + (random() % 6000));
  for (ContentRun& run : runs) {
    const uint32_t longest = 1U << (random() % 12);
    run = {static_cast<uint32_t>(1 + (random() % longest)), static_cast<Content>(random() % 4)};
  }
  const auto regions = plan_regions(runs);
  copied_pages(runs, regions);
  CHECK(regions.size() <= max_child_regions);
}

}  // namespace forkd::test
