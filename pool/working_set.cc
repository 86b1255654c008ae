#include "pool/working_set.h"

#include "base/random.h"
#include "pool/process_memory.h"
#include "proto/errors.h"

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

Task<> run_warm_up(Vm& vm, proto::Command command) {
  command.set_detach(false);
  command.set_open_stdin(false);
  proto::HostMessage request;
  *request.mutable_exec() = std::move(command);

  struct Outcome {
    std::optional<proto::GuestMessage> last;
    std::string output;
    Notifier ended;
  };
  const auto outcome = std::make_shared<Outcome>();
  vm.agent().open(std::move(request), [outcome, &agent = vm.agent()](proto::GuestMessage& message) {
    constexpr size_t quoted_bytes = 512;
    outcome->output += message.data().bytes();
    outcome->output.erase(0, outcome->output.size() - std::min(outcome->output.size(), quoted_bytes));
    if (message.last()) {
      outcome->last = std::move(message);
      outcome->ended.notify_all();
    } else if (message.has_data()) {
      proto::HostMessage credit;
      credit.mutable_credit()->set_bytes(message.data().bytes().size());
      agent.send(message.stream(), std::move(credit));
    }
  });
  if (!outcome->last) co_await outcome->ended.wait(Clock::now() + warm_up_limit);
  if (!outcome->last) fail(ErrorCode::timeout, "the warm-up ran for more than ", warm_up_limit.count(), " minutes");
  if (outcome->last->has_error()) throw from_proto(outcome->last->error());
  if (const uint32_t status = outcome->last->exit().status(); status != 0) {
    fail(ErrorCode::guest_failed, "the warm-up ended with status ", status, ": ", printable(outcome->output));
  }
}

}  // namespace

Task<proto::WorkingSet> record_working_set(Launcher& launcher, Workers& workers, SnapshotPtr snapshot,
                                           proto::Command warm_up) {
  const Launched clone = co_await launcher.fork(snapshot, random_id(), Purpose::trace);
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
  co_await run_warm_up(vm, std::move(warm_up));
  co_await pause_vcpus(vm);
  co_await workers.run(read_uses);
  add_runs(*working_set.mutable_warm_up_pages(), uses, [](PageUse use) { return use != PageUse::untouched; });
  co_return working_set;
}

}  // namespace forkd::pool
