#include "pool/restore_plan.h"

#include <catch2/catch.hpp>

#include "base/text.h"

namespace forkd::pool {
namespace {

void add_pages(google::protobuf::RepeatedPtrField<proto::PageRun>* runs, uint32_t first, uint32_t count = 1) {
  proto::PageRun& run = *runs->Add();
  run.set_first(first);
  run.set_count(count);
}

std::string runs_text(const proto::PageRuns& runs) {
  std::string text;
  for (int index = 0; index < runs.first_size(); ++index) text += cat(runs.first(index), "+", runs.count(index), " ");
  return text;
}

proto::RestorePlan plan_of(const proto::WorkingSet& set, const std::vector<uint32_t>& huge_blocks) {
  proto::RestorePlan plan;
  plan_mapping_ahead(set, huge_blocks, plan);
  return plan;
}

TEST_CASE("A huge page is mapped whole only where a fork writes nothing") {
  proto::WorkingSet set;
  for (const uint32_t page : {10, 600, 700, 1030, 1600}) add_pages(set.mutable_fork_reads(), page);
  add_pages(set.mutable_fork_writes(), 11);
  add_pages(set.mutable_fork_writes(), 1031, 2);
  const proto::MapAhead stage = plan_of(set, {1, 2}).for_fork();
  CHECK(runs_text(stage.copies()) == "11+1 ");
  CHECK(runs_text(stage.direct_copies()) == "1031+2 ");
  CHECK(runs_text(stage.small_pages()) == "10+2 1030+3 1600+1 ");
  CHECK(runs_text(stage.huge_pages()) == "512+1 ");
  CHECK(runs_text(stage.in_huge_pages()) == "600+1 700+1 ");
}

TEST_CASE("A command that writes to a huge page has the fork's reads there mapped again") {
  proto::WorkingSet set;
  for (const uint32_t page : {600, 1030}) add_pages(set.mutable_fork_reads(), page);
  add_pages(set.mutable_command_reads(), 1100);
  for (const uint32_t page : {700, 800}) add_pages(set.mutable_command_writes(), page);
  const proto::MapAhead stage = plan_of(set, {1, 2}).for_command();
  CHECK(runs_text(stage.copies()) == "700+1 ");
  CHECK(runs_text(stage.direct_copies()) == "800+1 ");
  CHECK(runs_text(stage.small_pages()) == "600+1 700+1 800+1 ");
  CHECK(runs_text(stage.huge_pages()).empty());
}

TEST_CASE("A client does not wait for a vast working set") {
  proto::WorkingSet set;
  add_pages(set.mutable_fork_reads(), 100, UINT32_MAX);
  add_pages(set.mutable_fork_writes(), 5);
  CHECK(runs_text(plan_of(set, {}).for_fork().small_pages()) == "5+1 ");
}

}  // namespace
}  // namespace forkd::pool
