#include "pool/parked_stock.h"

#include <spdlog/spdlog.h>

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

void cancel_refill(Vm& vm) {
  vm.stop(Error(ErrorCode::cancelled, "its pool no longer wants it"));
}

void stop_if_beyond_limits(Vm& vm, Clock::duration ran_for) {
  constexpr std::chrono::seconds longest(10);
  constexpr uint64_t most_written_bytes = 4 * mib;
  if (vm.stop_reason() || (ran_for < longest && file_size(vm.disk_writes()->get()) <= most_written_bytes)) return;
  vm.stop(Error(ErrorCode::exhausted, cat("a fork ran for more than ", longest.count(), " s or wrote more than ",
                                          format_size(most_written_bytes), " before it could be parked")));
}

Task<> keep_within_limits(std::weak_ptr<Vm> watched, std::weak_ptr<void> refill) {
  constexpr auto interval = std::chrono::milliseconds(50);
  for (const auto start = Clock::now();;) {
    co_await sleep_for(interval);
    const auto vm = watched.lock();
    if (!vm || refill.expired()) co_return;
    stop_if_beyond_limits(*vm, Clock::now() - start);
  }
}

}  // namespace

const snapshot::MemoryImage* ParkedStock::image() const {
  return parked_.empty() ? nullptr : parked_.front().launched.vm->image();
}

Task<> ParkedStock::park_one(Launcher& launcher, Foreground& foreground, SnapshotPtr snapshot, bool unasked) {
  ++launching_;
  return launch(launcher, foreground, std::move(snapshot), unasked, generation_);
}

Task<> ParkedStock::launch(Launcher& launcher, Foreground& foreground, SnapshotPtr snapshot, bool unasked,
                           uint64_t generation) {
  const Executor executor = co_await asio::this_coro::executor;
  const auto under_way = std::make_shared<bool>();
  const auto starting = starting_.emplace(starting_.end());
  const OnExit done([this, &starting] {
    starting_.erase(starting);
    --launching_;
  });
  const Launcher::Meanwhile note_start = [&](const Launched& launched) {
    *starting = launched.vm;
    if (generation != generation_) cancel_refill(*launched.vm);
    if (unasked) spawn(executor, keep_within_limits(launched.vm, under_way));
  };
  const auto start = Clock::now();
  co_await foreground.give_way();
  if (generation != generation_) co_return;
  Launched launched;
  try {
    launched = co_await launcher.fork(snapshot, group, "", Purpose::park, note_start);
    co_await rehearse_claim(*launched.vm, snapshot->description());
    co_await pause_vcpus(*launched.vm);
    if (unasked) stop_if_beyond_limits(*launched.vm, {});
    launched.vm->throw_if_stopped();
  } catch (const std::exception&) {
    if (generation == generation_) throw;
  }
  if (generation != generation_) co_return;

  sizer.note_refill(Clock::now() - start);
  launched.vm->on_stop([this, vm = launched.vm.get()] {
    take(std::ranges::find(parked_, vm, [](const Parked& each) { return each.launched.vm.get(); }));
    changed_.notify_all();
  });
  const uint64_t bytes = measure_usage(launched.vm->pid(), -1).private_bytes;
  parked_.emplace_back(std::move(launched), bytes);
  private_bytes_ += bytes;
}

Launched ParkedStock::take(const std::deque<Parked>::iterator& parked) {
  Launched launched = std::move(parked->launched);
  private_bytes_ -= parked->private_bytes;
  parked_.erase(parked);
  launched.vm->on_stop(nullptr);
  return launched;
}

Task<std::optional<Launched>> ParkedStock::claim(Foreground& foreground, Launcher::Meanwhile meanwhile) {
  // After clear(), the stock may fill with forks of another snapshot.
  for (const uint64_t generation = generation_; generation == generation_ && !parked_.empty();) {
    Launched claimed = take(std::prev(parked_.end()));
    claimed.tier = proto::Sandbox::CLAIM;
    const auto hold = foreground.hold();
    StartTimes& times = claimed.vm->start_times();
    // First, since the VMM takes longer to wake than the rest takes to send.
    times.mark(StartStep::vmm_told);
    resume_vcpus(*claimed.vm);
    if (claimed.vm->stop_reason()) continue;
    const auto thawed = thaw(*claimed.vm);
    times.mark(StartStep::agent_told);
    if (meanwhile) meanwhile(claimed);
    try {
      co_await thawed.get(agent_answer_limit);
      times.mark(StartStep::answer_read);
      claimed.vm->favour_next_command(foreground);
      co_return claimed;
    } catch (const Error& error) {
      spdlog::warn("the parked VM {} failed when claimed: {}", claimed.id, error.what());
      // Its fellows are likely to hang as well, and the client has waited long enough.
      if (error.code() == ErrorCode::timeout) break;
    }
  }
  co_return std::nullopt;
}

void ParkedStock::drop_oldest() {
  take(parked_.begin());
}

void ParkedStock::clear() {
  ++generation_;
  while (!parked_.empty()) drop_oldest();
  for (const auto& starting : starting_) {
    if (const auto vm = starting.lock()) cancel_refill(*vm);
  }
}

}  // namespace forkd::pool
