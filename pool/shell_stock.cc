#include "pool/shell_stock.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>

#include "base/async/backoff.h"

namespace forkd::pool {

ShellStock::ShellStock(const Executor& executor, Workers& workers, const Foreground& foreground, Cgroups& cgroups,
                       size_t shells_per_shape, std::string disk_folder, bool own_cores)
    : workers_(workers),
      foreground_(foreground),
      cgroups_(cgroups),
      shells_per_shape_(shells_per_shape),
      disk_folder_(std::move(disk_folder)),
      zygote_(cgroups, own_cores),
      // Enough to keep every CPU busy, and few enough to fit the zygote's socket.
      builders_(std::clamp<size_t>(size_t{2} * std::thread::hardware_concurrency(), 2, 32)) {
  for (size_t count = 0; count < refills_at_once(); ++count) spawn(executor, keep_filled());
}

size_t ShellStock::ready_count() const {
  size_t count = 0;
  for (const auto& shelf : shelves_) count += shelf->shells.size();
  return count;
}

ShellStock::Shelf& ShellStock::shelf_for(const KeyedShape& shape) {
  const auto found = std::ranges::find_if(shelves_, [&](const auto& shelf) { return shelf->shape.key == shape.key; });
  if (found != shelves_.end()) {
    shelves_.splice(shelves_.begin(), shelves_, found);
  } else {
    shelves_.push_front(std::make_shared<Shelf>(shape));
    if (shelves_.size() > max_shapes) shelves_.pop_back();
  }
  return *shelves_.front();
}

void ShellStock::expect(const KeyedShape& shape) {
  shelf_for(shape);
  refill();
}

std::shared_ptr<Vm> ShellStock::take(const KeyedShape& shape) {
  auto& shells = shelf_for(shape).shells;
  if (shells.empty()) return nullptr;
  // The newest, whose pages are the likeliest to be in the CPU's caches.
  auto shell = std::move(shells.back());
  shells.pop_back();
  shell->on_stop(nullptr);
  return shell;
}

Task<std::shared_ptr<Vm>> ShellStock::build(const proto::Shape& shape) {
  const auto permit = co_await builders_.acquire();
  std::unique_ptr<VmCgroup> cgroup;
  if (cgroups_.problem().empty()) co_await workers_.run([&] { cgroup = cgroups_.create(shape); });
  proto::SpawnShell request;
  *request.mutable_shape() = shape;
  request.set_memory_floor_bytes(memory_floor_bytes_);
  co_return co_await Vm::make_shell(zygote_, workers_, request, disk_folder_, std::move(cgroup));
}

void ShellStock::stop() {
  shelves_.clear();
  zygote_.stop();
}

std::shared_ptr<ShellStock::Shelf> ShellStock::emptiest_shelf() const {
  const auto fill = [](const auto& shelf) { return shelf->shells.size() + shelf->building; };
  const auto found = std::ranges::min_element(shelves_, {}, fill);
  return found != shelves_.end() && fill(*found) < shells_per_shape_ ? *found : nullptr;
}

Task<> ShellStock::keep_filled() {
  Backoff backoff;
  for (;;) {
    while (!emptiest_shelf()) co_await wanted_.wait();
    co_await foreground_.give_way();
    const auto shelf = emptiest_shelf();
    if (!shelf) continue;
    ++shelf->building;
    try {
      auto shell = co_await build(shelf->shape.shape);
      --shelf->building;
      shell->on_stop([this, &shells = shelf->shells] {
        std::erase_if(shells, [](const auto& held) { return held->stop_reason().has_value(); });
        refill();
      });
      shelf->shells.push_back(std::move(shell));
      backoff.reset();
      continue;
    } catch (const std::exception& error) {
      --shelf->building;
      spdlog::warn("cannot build a shell ahead: {}", error.what());
      // Otherwise a shape that can never be built would starve the others. Its next request brings it back.
      if (shelf->shells.empty()) shelves_.remove(shelf);
    }
    co_await sleep_for(backoff.next());
  }
}

}  // namespace forkd::pool
