#include "pool/working_set.h"

#include "base/random.h"
#include "pool/guest_command.h"
#include "pool/process_memory.h"

namespace forkd::pool {
namespace {

constexpr auto warm_up_limit = std::chrono::minutes(10);

template <typename Wanted>
void add_runs(google::protobuf::RepeatedPtrField<proto::PageRun>& runs, std::span<const PageUse> uses, Wanted wanted) {
  for_each_run(uses, wanted, [&](uint64_t first, uint64_t count) {
    proto::PageRun& run = *runs.Add();
    run.set_first(first);
    run.set_count(count);
  });
}

}  // namespace

Task<proto::WorkingSet> record_working_set(Launcher& launcher, Workers& workers, SnapshotPtr snapshot,
                                           std::string group, proto::Command warm_up) {
  const Launched clone = co_await launcher.fork(snapshot, group, random_id(), Purpose::trace);
  Vm& vm = *clone.vm;
  std::vector<PageUse> uses;
  const auto read_uses = [&] {
    uses = ProcessMemory(vm.pid(), vm.pidfd()).page_uses(snapshot->description().shape().memory_bytes());
  };

  proto::WorkingSet working_set;
  co_await pause_vcpus(vm);
  co_await workers.run(read_uses);
  add_runs(*working_set.mutable_fork_reads(), uses, [](PageUse use) { return use == PageUse::mapped; });
  add_runs(*working_set.mutable_fork_writes(), uses, [](PageUse use) { return use == PageUse::written; });
  if (warm_up.argv().empty()) co_return working_set;

  resume_vcpus(vm);
  std::string what = "the warm-up";
  co_await run_guest_command(vm, std::move(warm_up), std::move(what), warm_up_limit);
  co_await pause_vcpus(vm);
  co_await workers.run(read_uses);
  add_runs(*working_set.mutable_warm_up_pages(), uses, [](PageUse use) { return use != PageUse::untouched; });
  co_return working_set;
}

}  // namespace forkd::pool
