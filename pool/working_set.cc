#include "pool/working_set.h"

#include "base/random.h"
#include "pool/guest_command.h"
#include "pool/process_memory.h"

namespace forkd::pool {
namespace {

constexpr auto warm_up_limit = std::chrono::minutes(10);

using Runs = google::protobuf::RepeatedPtrField<proto::PageRun>;

template <typename Wanted>
void add_runs(Runs& runs, std::span<const PageUse> uses, Wanted wanted) {
  for_each_run(uses, wanted, [&](uint64_t first, uint64_t count) {
    proto::PageRun& run = *runs.Add();
    run.set_first(first);
    run.set_count(count);
  });
}

void add_reads_and_writes(Runs& reads, Runs& writes, std::span<const PageUse> uses) {
  add_runs(reads, uses, [](PageUse use) { return use == PageUse::mapped; });
  add_runs(writes, uses, [](PageUse use) { return use == PageUse::written; });
}

// Leaves the guest's vCPUs stopped.
Task<std::vector<PageUse>> page_uses_of(Vm& vm, uint64_t memory_bytes, Workers& workers) {
  std::vector<PageUse> uses;
  co_await pause_vcpus(vm);
  co_await workers.run([&] { uses = ProcessMemory(vm.pid(), vm.pidfd()).page_uses(memory_bytes); });
  co_return uses;
}

}  // namespace

Task<proto::WorkingSet> record_working_set(Launcher& launcher, Workers& workers, SnapshotPtr snapshot,
                                           std::string group, proto::Command warm_up) {
  const Launched clone = co_await launcher.fork(snapshot, group, random_id(), Purpose::trace);
  Vm& vm = *clone.vm;
  const proto::SnapshotDescription& description = snapshot->description();
  const uint64_t memory_bytes = description.shape().memory_bytes();
  proto::WorkingSet working_set;
  const std::vector<PageUse> at_answer = co_await page_uses_of(vm, memory_bytes, workers);
  add_reads_and_writes(*working_set.mutable_fork_reads(), *working_set.mutable_fork_writes(), at_answer);

  resume_vcpus(vm);
  if (description.has_after_fork()) co_await run_after_fork(vm, description);
  co_await run_empty_command(vm, description);
  std::vector<PageUse> uses = co_await page_uses_of(vm, memory_bytes, workers);
  std::ranges::transform(uses, at_answer, uses.begin(),
                         [](PageUse now, PageUse earlier) { return now == earlier ? PageUse::untouched : now; });
  add_reads_and_writes(*working_set.mutable_command_reads(), *working_set.mutable_command_writes(), uses);
  if (warm_up.argv().empty()) co_return working_set;

  resume_vcpus(vm);
  std::string what = "the warm-up";
  co_await run_guest_command(vm, std::move(warm_up), std::move(what), warm_up_limit);
  uses = co_await page_uses_of(vm, memory_bytes, workers);
  add_runs(*working_set.mutable_warm_up_pages(), uses, [](PageUse use) { return use != PageUse::untouched; });
  co_return working_set;
}

}  // namespace forkd::pool
