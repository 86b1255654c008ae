#include "pool/warm_pools.h"

#include "snapshot/format/message_file.h"

namespace forkd::pool {
namespace {

constexpr snapshot::FileType settings_type{"FORKDPOL", 1};

constexpr uint32_t max_automatic_size = 64;
// Any tenant can cause automatic stocks, so they are bounded, and no group can take all.
constexpr size_t max_automatic_stocks = 256, max_automatic_stocks_per_group = 16;

std::string pool_name(const std::string& name_or_id) {
  return snapshot::is_snapshot_id(name_or_id) ? name_or_id : snapshot::canonical_name(name_or_id);
}

// A parked VM's processes have run for a moment, but nothing that they did has left the VM. An after-fork command is
// another matter: a user may count on it running at the request. Parking also loads the whole cache, which an operator
// who chose on-demand loading does not want.
bool can_park_unasked(const snapshot::Snapshot& snapshot, const snapshot::PageServer& pages) {
  return !snapshot.description().has_after_fork() && pages.options().prefetch != snapshot::Prefetch::on_demand;
}

}  // namespace

WarmPools::WarmPools(const Loops& loops, Launcher& launcher, snapshot::Store& store, snapshot::PageServer& pages,
                     Workers& workers, Settings settings)
    : services_{loops, mutex_, launcher, store, pages, workers},
      settings_(std::move(settings)),
      demand_(settings_.options) {
  services_.has_room = [this](const WarmPool& pool, const std::string& group) {
    if (group != snapshot::no_group && !settings_.may_run(group)) return false;
    const snapshot::Snapshot& snapshot = *pool.snapshot();
    return may_park(room(snapshot.description().shape().memory_bytes()),
                    services_.pages.uncached_bytes(snapshot, group), pool.automatic());
  };
  services_.first_group = [this](const WarmPool& pool) {
    return first_group(pool.setting().snapshot(), *pool.snapshot());
  };
  const auto stored =
      snapshot::read_message_file<proto::PoolSettings>(settings_.path, settings_type, "set the pools again");
  for (const auto& setting : stored.pools()) {
    pools_[setting.snapshot()] = WarmPool::start(services_, setting, nullptr, false);
  }
}

// A pool that nobody has used yet fills all the same, so that its first request is a claim. Unless it is plain who will
// ask, its stock belongs to no group, and goes to the first that does.
std::string WarmPools::first_group(const std::string& name, const snapshot::Snapshot& snapshot) const {
  std::string owner(snapshot::owner_of(name));
  if (snapshot::is_snapshot_id(name)) {
    // A tenant's own snapshot must not run on another group's pages. Any public name sorts ahead of an owner.
    std::set<std::string> owners;
    const proto::Snapshot known = services_.store.inspect(name);
    for (const std::string& each : known.names()) owners.emplace(snapshot::owner_of(each));
    if (!owners.empty()) owner = *owners.begin();
  }
  if (!owner.empty()) return settings_.group_of(owner);
  // The pool of a tenant's own name uses the root's cache whether or not anyone asks, so that tells nothing.
  const bool has_own_pool = std::ranges::any_of(pools_, [&](const auto& entry) {
    const SnapshotPtr& other = entry.second->snapshot();
    return !snapshot::owner_of(entry.first).empty() && other &&
           other->root_or_self().id() == snapshot.root_or_self().id();
  });
  return has_own_pool ? std::string(snapshot::no_group) : services_.pages.only_group_on(snapshot);
}

void WarmPools::note_request(const std::string& name, const SnapshotPtr& snapshot, const std::string& group) {
  const std::scoped_lock lock(mutex_);
  const auto now = Clock::now();
  const bool repeated = !name.empty() && demand_.note_request(name, snapshot->id(), group, now);
  bool is_set = false;
  for (const auto& [key, pool] : pools_) {
    if (pool->automatic() || (key != name && pool->snapshot() != snapshot)) continue;
    is_set = true;
    // It has yet to follow its name.
    if (pool->snapshot() != snapshot) continue;
    if (pool->stocks().contains(snapshot::no_group)) hand_over(*snapshot, group);
    pool->serve(group, now);
  }
  if (!is_set && repeated && !stopped_) serve_automatically(name, snapshot, group);
}

// The snapshots of one root share its cache, so their unowned stocks must all go to the same group.
void WarmPools::hand_over(const snapshot::Snapshot& snapshot, const std::string& group) {
  services_.pages.hand_over(snapshot, group);
  for (const auto& [name, pool] : pools_) {
    if (pool->snapshot() && pool->snapshot()->root_or_self().id() == snapshot.root_or_self().id()) {
      pool->hand_over(group);
    }
  }
}

void WarmPools::serve_automatically(const std::string& name, const SnapshotPtr& snapshot, const std::string& group) {
  // The name may have moved or gone while the request waited.
  if (!can_park_unasked(*snapshot, services_.pages) || services_.store.find_open(name) != snapshot) return;
  auto found = pools_.find(name);
  if (found == pools_.end() || !found->second->stocks().contains(group)) {
    size_t stocks = 0, groups_stocks = 0;
    for (const auto& [key, pool] : pools_) {
      if (!pool->automatic()) continue;
      stocks += pool->stocks().size();
      groups_stocks += pool->stocks().count(group);
    }
    if (stocks >= max_automatic_stocks || groups_stocks >= max_automatic_stocks_per_group) return;
  }
  if (found == pools_.end()) {
    proto::PoolSetting setting;
    setting.set_snapshot(name);
    setting.set_min(1);
    setting.set_max(max_automatic_size);
    found = pools_.emplace(name, WarmPool::start(services_, setting, snapshot, true)).first;
  }
  found->second->serve(group, Clock::now());
}

WarmPools::Claim WarmPools::claim(const SnapshotPtr& snapshot, const std::string& group, bool is_retry) {
  std::unique_lock lock(mutex_);
  std::shared_ptr<WarmPool> pool;
  std::shared_ptr<ParkedStock> stock;
  for (const auto& [name, each] : pools_) {
    if (each->snapshot() != snapshot || (stock && stock->size() > 0)) continue;
    if (const auto found = each->stocks().find(group); found != each->stocks().end()) {
      pool = each;
      stock = found->second;
    }
  }
  if (!stock) return {};
  if (!is_retry) stock->sizer.note_arrival(Clock::now());
  const Executor& loop = services_.loops.here();
  std::shared_ptr<void> refill = refill_afterwards(loop, [this, pool] {
    const std::scoped_lock again(mutex_);
    pool->refill();
  });
  if (stock->size() == 0) return {.has_pool = true};
  Launched parked = stock->take_newest();
  lock.unlock();
  try {
    Launch launch = unpark(std::move(parked), loop);
    launch.refill = std::move(refill);
    return {true, std::move(launch)};
  } catch (const Error&) {
    // It died in the stock.
    return claim(snapshot, group, true);
  }
}

Task<proto::Pool> WarmPools::set(proto::SetPoolRequest request) {
  proto::PoolSetting setting;
  setting.set_snapshot(pool_name(request.snapshot()));
  setting.set_min(request.min());
  setting.set_max(request.max() == 0 ? request.min() : request.max());
  if (setting.max() < setting.min()) fail(ErrorCode::invalid_argument, "a pool's maximum cannot be below its minimum");
  if (setting.max() > max_size) fail(ErrorCode::invalid_argument, "a pool holds at most ", max_size, " VMs");
  const std::string& name = setting.snapshot();
  SnapshotPtr snapshot;
  co_await services_.workers.run([&] { snapshot = services_.store.resolve(name); });
  std::unique_lock lock(mutex_);
  const auto groups = demand_.groups_of(name, snapshot->id(), Clock::now());
  // Under the lock, as in WarmPool::park_into().
  Launcher::Source source;
  if (setting.max() > 0) {
    source = services_.launcher.open(snapshot, groups.empty() ? first_group(name, *snapshot) : groups.begin()->first);
  }
  lock.unlock();
  if (source.image) co_await services_.launcher.expect(source.image);

  const auto permit = co_await settings_writer_.acquire();
  co_await save(name, setting);
  lock.lock();
  if (stopped_) fail(ErrorCode::unavailable, "the daemon is stopping; the pool is set for its next start");
  std::shared_ptr<WarmPool>& entry = pools_[name];
  if (!entry) entry = WarmPool::start(services_, setting, snapshot, false);
  const std::shared_ptr<WarmPool> pool = entry;
  pool->set(setting);
  // An unowned stock is always a pool's only one.
  if (!pool->stocks().contains(snapshot::no_group)) {
    for (const auto& [group, requested] : groups) pool->serve(group, requested);
  }
  end_automatic_pools([&](const WarmPool& other) { return other.snapshot() == snapshot; });
  proto::Pool described = pool->describe(std::nullopt);
  described.set_snapshot_id(snapshot->id());
  co_return described;
}

Task<> WarmPools::remove(std::string name) {
  name = pool_name(name);
  const auto permit = co_await settings_writer_.acquire();
  std::unique_lock lock(mutex_);
  if (!pools_.contains(name)) fail(ErrorCode::not_found, "there is no pool for ", name, "; see `forkctl pool ls`");
  if (!pools_.at(name)->automatic()) {
    lock.unlock();
    co_await save(name, std::nullopt);
    lock.lock();
  }
  pools_.extract(name).mapped()->end();
}

Task<> WarmPools::save(std::string changed_name, std::optional<proto::PoolSetting> setting) {
  proto::PoolSettings stored;
  std::unique_lock lock(mutex_);
  for (const auto& [name, pool] : pools_) {
    if (name != changed_name && !pool->automatic()) *stored.add_pools() = pool->setting();
  }
  lock.unlock();
  if (setting) *stored.add_pools() = *setting;
  co_await services_.workers.run(
      [&] { snapshot::write_checked_file(settings_.path, settings_type, stored.SerializeAsString()); });
}

void WarmPools::stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  for (const auto& [name, pool] : pools_) pool->end();
}

proto::PoolList WarmPools::list(const std::optional<std::string>& group) const {
  const std::scoped_lock lock(mutex_);
  proto::PoolList all;
  for (const auto& [name, pool] : pools_) {
    if (!group || !pool->automatic() || pool->stocks().contains(*group)) *all.add_pools() = pool->describe(group);
  }
  return all;
}

WarmPools::Totals WarmPools::totals(bool automatic_only) const {
  const std::scoped_lock lock(mutex_);
  return add_up(automatic_only);
}

WarmPools::Totals WarmPools::add_up(bool automatic_only) const {
  Totals sum;
  for (const auto& [name, pool] : pools_) {
    if (automatic_only && !pool->automatic()) continue;
    for (const auto& [group, stock] : pool->stocks()) {
      sum.vms += stock->size();
      sum.launching += stock->launching();
      sum.private_bytes += stock->private_bytes();
    }
  }
  return sum;
}

void WarmPools::for_each_stock(const std::function<void(const WarmPool&, const ParkedStock&)>& visit) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, pool] : pools_) {
    for (const auto& [group, stock] : pool->stocks()) visit(*pool, *stock);
  }
}

void WarmPools::end_automatic_pools(const std::function<bool(const WarmPool&)>& is_unwanted) {
  std::erase_if(pools_, [&](const auto& entry) {
    WarmPool& pool = *entry.second;
    if (!pool.automatic() || !is_unwanted(pool)) return false;
    pool.end();
    return true;
  });
}

void WarmPools::names_changed() {
  const std::scoped_lock lock(mutex_);
  end_automatic_pools(
      [this](const WarmPool& pool) { return services_.store.find_open(pool.setting().snapshot()) != pool.snapshot(); });
  for (const auto& [name, pool] : pools_) {
    if (!pool->automatic()) pool->follow_name_again();
  }
}

void WarmPools::tidy_up() {
  const std::scoped_lock lock(mutex_);
  const auto now = Clock::now();
  const PoolOptions& options = settings_.options;
  demand_.forget_old_requests(now);
  for (const auto& [name, pool] : pools_) {
    pool->drop_groups_idle_since(now - (pool->automatic() ? options.automatic_idle : options.group_idle));
    pool->replace_dead_vms();
  }
  end_automatic_pools([](const WarmPool& pool) { return pool.stocks().empty(); });
}

ParkingRoom WarmPools::room(uint64_t more_guest_bytes) const {
  const Occupancy host = settings_.occupancy();
  const Capacity& capacity = host.capacity;
  const Holding& held = host.held;
  const Totals all = add_up(false), automatic = add_up(true);
  return {.spare_bytes = capacity.under_pressure() ? -1 : capacity.spare_bytes(held.memory_bytes + more_guest_bytes),
          .spare_vms = int64_t{settings_.max_vms} - static_cast<int64_t>(held.running + all.vms + all.launching),
          .automatic_bytes = static_cast<int64_t>(automatic.private_bytes),
          .automatic_vms = static_cast<int64_t>(automatic.vms + automatic.launching)};
}

// Returns the VM's private bytes, or nothing if there is no VM to drop.
std::optional<uint64_t> WarmPools::drop_one_vm(bool automatic_only) {
  WarmPool* owner = nullptr;
  ParkedStock* largest = nullptr;
  for (const auto& [name, pool] : pools_) {
    if (automatic_only && !pool->automatic()) continue;
    for (const auto& [group, stock] : pool->stocks()) {
      if (stock->size() == 0) continue;
      if (largest == nullptr || std::pair(pool->automatic(), stock->private_bytes()) >
                                    std::pair(owner->automatic(), largest->private_bytes())) {
        owner = pool.get();
        largest = stock.get();
      }
    }
  }
  if (largest == nullptr) return std::nullopt;
  const uint64_t before = largest->private_bytes();
  largest->drop_oldest();
  owner->rest();
  return before - largest->private_bytes();
}

bool WarmPools::empty_automatic_pools() {
  const std::scoped_lock lock(mutex_);
  return empty_automatic_stocks();
}

bool WarmPools::empty_automatic_stocks() {
  const bool any_parked = add_up(true).vms > 0;
  for (const auto& [name, pool] : pools_) {
    if (!pool->automatic()) continue;
    for (const auto& [group, stock] : pool->stocks()) stock->clear();
    pool->rest();
  }
  return any_parked;
}

bool WarmPools::fit_to_host() {
  const std::scoped_lock lock(mutex_);
  bool dropped = false;
  for (ParkingRoom left = room(); left.spare_vms < 0 || automatic_pools_must_shrink(left); left = room()) {
    if (!drop_one_vm(left.spare_vms >= 0)) {
      // What remains is still launching, and its memory is not counted anywhere yet.
      empty_automatic_stocks();
      break;
    }
    dropped = true;
  }
  return dropped;
}

uint64_t WarmPools::shed(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  uint64_t freed = 0;
  while (freed < bytes) {
    const auto dropped = drop_one_vm(false);
    if (!dropped) break;
    freed += *dropped;
  }
  return freed;
}

}  // namespace forkd::pool
