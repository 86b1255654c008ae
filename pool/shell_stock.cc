#include "pool/shell_stock.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>

namespace forkd::pool {

ShellStock::ShellStock(const Loops& loops, Workers& workers, Cgroups& cgroups, Settings settings)
    : loops_(loops), workers_(workers), settings_(std::move(settings)) {
  // Enough to keep every CPU busy, and few enough to fit a zygote's socket.
  const size_t at_once = std::clamp<size_t>(size_t{2} * std::thread::hardware_concurrency() / loops.size(), 2, 32);
  while (builders_.size() < loops.size()) builders_.emplace_back(cgroups, settings_.own_cores, at_once);
  host_ = builders_.front().zygote.lock()->host();
}

ShellStock::Shelf& ShellStock::Stock::shelf_for(const KeyedShape& shape) {
  const auto found = std::ranges::find_if(shelves, [&](const auto& shelf) { return shelf->shape.key == shape.key; });
  if (found != shelves.end()) {
    shelves.splice(shelves.begin(), shelves, found);
  } else {
    shelves.push_front(std::make_shared<Shelf>(shape));
    if (shelves.size() > max_shapes) shelves.pop_back();
  }
  return *shelves.front();
}

std::shared_ptr<ShellStock::Shelf> ShellStock::Stock::emptiest_shelf(size_t shells_per_shape) const {
  const auto fill = [](const auto& shelf) { return shelf->shells.size() + shelf->building; };
  const auto found = std::ranges::min_element(shelves, {}, fill);
  return found != shelves.end() && fill(*found) < shells_per_shape ? *found : nullptr;
}

size_t ShellStock::ready_count() const {
  const auto stock = stock_.lock();
  size_t count = 0;
  for (const auto& shelf : stock->shelves) count += shelf->shells.size();
  return count;
}

void ShellStock::expect(const KeyedShape& shape) {
  stock_.lock()->shelf_for(shape);
  refill();
}

std::shared_ptr<Vm> ShellStock::take(const KeyedShape& shape) {
  const auto stock = stock_.lock();
  auto& shells = stock->shelf_for(shape).shells;
  if (shells.empty()) return nullptr;
  // The newest, whose pages are the likeliest to be in the CPU's caches.
  auto shell = std::move(shells.back());
  shells.pop_back();
  shell->join_loop(loops_.here());
  return shell;
}

Task<std::shared_ptr<Vm>> ShellStock::build(const proto::Shape& shape) {
  Builder& builder = builders_[Loops::current()];
  const auto permit = co_await builder.turns.acquire();
  proto::SpawnShell request;
  *request.mutable_shape() = shape;
  request.set_memory_floor_bytes(memory_floor_bytes_);
  SpawnedShell spawned;
  co_await run_blocking([&] { spawned = builder.zygote.lock()->spawn_shell(request, settings_.disk_folder); });
  Task<std::shared_ptr<Vm>> ready = Vm::await_shell(workers_, std::move(spawned));
  co_return co_await std::move(ready);
}

void ShellStock::replace_dead_shells() {
  {
    const auto stock = stock_.lock();
    for (const auto& shelf : stock->shelves) std::erase_if(shelf->shells, std::mem_fn(&Vm::has_ended));
  }
  refill();
}

void ShellStock::stop() {
  stock_.lock()->shelves.clear();
  for (Builder& builder : builders_) builder.zygote.lock()->dismiss();
  for (Builder& builder : builders_) builder.zygote.lock()->wait_for_end();
}

void ShellStock::start_refill(const Executor& loop) {
  const auto stock = stock_.lock();
  if (stock->refills == refills_at_once() || !stock->emptiest_shelf(settings_.shells_per_shape)) return;
  ++stock->refills;
  spawn_later(loop, refill_one());
}

Task<> ShellStock::refill_one() {
  const OnExit hand_on([this] {
    --stock_.lock()->refills;
    start_refill(loops_.next());
  });
  co_await give_way_to_clients();
  std::shared_ptr<Shelf> shelf;
  {
    const auto stock = stock_.lock();
    shelf = stock->emptiest_shelf(settings_.shells_per_shape);
    if (!shelf) co_return;
    ++shelf->building;
  }
  start_refill(loops_.next());
  co_await build_onto(std::move(shelf));
}

Task<> ShellStock::build_onto(std::shared_ptr<Shelf> shelf) {
  std::shared_ptr<Vm> shell;
  try {
    shell = co_await build(shelf->shape.shape);
    shell->leave_loop();
  } catch (const std::exception& error) {
    spdlog::warn("cannot build a shell ahead: {}", error.what());
  }
  Clock::duration rest;
  {
    const auto stock = stock_.lock();
    --shelf->building;
    if (shell) {
      shelf->shells.push_back(std::move(shell));
      co_return stock->backoff.reset();
    }
    // Otherwise a shape that can never be built would starve the others. Its next request brings it back.
    if (shelf->shells.empty()) stock->shelves.remove(shelf);
    rest = stock->backoff.next();
  }
  co_await sleep_for(rest);
}

}  // namespace forkd::pool
