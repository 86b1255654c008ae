#include "pool/parking.h"

#include "base/file.h"
#include "pool/guest_command.h"

namespace forkd::pool {
namespace {

// A clone pays a fault for each page that it touches first. This pays for those that a claim and any first command
// will touch, and leaves the guest's processes frozen.
Task<> rehearse_claim(Vm& vm, const proto::SnapshotDescription& description) {
  const auto thawed = thaw(vm);
  co_await thawed.get(agent_answer_limit);
  co_await run_empty_command(vm, description);
  const auto frozen = freeze(vm);
  co_await frozen.get(agent_answer_limit);
}

Task<> stop_if_beyond_limits(std::shared_ptr<Vm> vm, Clock::duration ran_for) {
  constexpr std::chrono::seconds longest(10);
  constexpr uint64_t most_written_bytes = 4 * mib;
  const auto file = vm->disk_writes();
  uint64_t written_bytes = 0;
  if (file) co_await run_blocking([&] { written_bytes = file_size(file->get()); });
  if (ran_for < longest && written_bytes <= most_written_bytes) co_return;
  vm->stop(Error(ErrorCode::exhausted, cat("a fork ran for more than ", longest.count(), " s or wrote more than ",
                                           format_size(most_written_bytes), " before it could be parked")));
}

// The VM leaves this loop once it is parked, so its watcher must have let go of it by then.
struct LimitWatch {
  std::shared_ptr<Vm> vm;
  Semaphore looking{1};
};

Task<> keep_within_limits(std::shared_ptr<LimitWatch> watch) {
  constexpr auto interval = std::chrono::milliseconds(50);
  for (const auto start = Clock::now();;) {
    co_await sleep_for(interval);
    const auto permit = co_await watch->looking.acquire();
    if (!watch->vm) co_return;
    co_await stop_if_beyond_limits(watch->vm, Clock::now() - start);
  }
}

}  // namespace

Task<ParkedVm> park(Launch& launch, bool unasked) {
  const Executor executor = co_await asio::this_coro::executor;
  Vm& vm = *launch.vm;
  const auto watch = std::make_shared<LimitWatch>(launch.vm);
  const OnExit stop_watching([&watch] { watch->vm.reset(); });
  if (unasked) spawn(executor, keep_within_limits(watch));
  co_await launch.finish();
  co_await rehearse_claim(vm, launch.snapshot->description());
  co_await pause_vcpus(vm);

  const auto permit = co_await watch->looking.acquire();
  if (unasked) co_await stop_if_beyond_limits(launch.vm, Clock::duration());
  const pid_t pid = vm.pid();
  uint64_t private_bytes = 0;
  co_await run_blocking([&] { private_bytes = measure_usage(pid, -1).private_bytes; });
  vm.throw_if_stopped();
  vm.leave_loop();
  co_return ParkedVm{static_cast<Launched&&>(launch), private_bytes};
}

Launch unpark(Launched parked, const Executor& loop) {
  Launch launch{std::move(parked)};
  launch.tier = proto::Sandbox::CLAIM;
  Vm& vm = *launch.vm;
  // First, since the VMM takes longer to wake than the rest takes to send.
  vm.start_times().mark(StartStep::vmm_told);
  resume_vcpus(vm);
  launch.answer = thaw(vm);
  vm.start_times().mark(StartStep::agent_told);
  vm.join_loop(loop);
  launch.hold = hold_refills();
  return launch;
}

}  // namespace forkd::pool
