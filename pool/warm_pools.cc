#include "pool/warm_pools.h"

#include <spdlog/spdlog.h>

#include "base/random.h"
#include "snapshot/format/checked_file.h"

namespace forkd::pool {
namespace {

constexpr snapshot::FileType settings_type{"FORKDPOL", 1};

std::string pool_name(const std::string& name_or_id) {
  return snapshot::is_snapshot_id(name_or_id) ? name_or_id : snapshot::canonical_name(name_or_id);
}

proto::PoolSettings read_settings(const std::string& path) {
  proto::PoolSettings settings;
  try {
    if (!settings.ParseFromString(snapshot::read_checked_file(path, settings_type).payload)) {
      fail(ErrorCode::damaged, path, " is malformed");
    }
  } catch (const Error& error) {
    if (error.code() == ErrorCode::not_found) return settings;
    fail(error.code(), error.what(), "; restore the file, or remove it and set the pools again");
  }
  return settings;
}

}  // namespace

WarmPools::WarmPools(const Executor& executor, Launcher& launcher, Foreground& foreground, snapshot::Store& store,
                     Workers& workers, std::string settings_path)
    : executor_(executor),
      launcher_(launcher),
      foreground_(foreground),
      store_(store),
      workers_(workers),
      settings_path_(std::move(settings_path)) {
  const proto::PoolSettings settings = read_settings(settings_path_);
  for (const auto& setting : settings.pools()) apply(setting);
}

Task<std::optional<Launched>> WarmPools::claim(SnapshotPtr snapshot) {
  for (;;) {
    const auto found = std::ranges::find_if(
        pools_, [&](const auto& entry) { return entry.second->snapshot == snapshot && !entry.second->parked.empty(); });
    if (found == pools_.end()) co_return std::nullopt;
    const std::shared_ptr<Pool> pool = found->second;
    Launched claimed = std::move(pool->parked.back());
    pool->parked.pop_back();
    claimed.vm->on_stop(nullptr);
    claimed.tier = proto::Sandbox::CLAIM;

    const auto hold = foreground_.hold();
    try {
      const auto thawed = thaw(*claimed.vm);
      resume_vcpus(*claimed.vm);
      co_await thawed.get(agent_answer_limit);
      pool->changed.notify_all();
      co_return claimed;
    } catch (const Error& error) {
      spdlog::warn("a parked VM of {} failed when claimed: {}", pool->setting.snapshot(), error.what());
      pool->changed.notify_all();
      // Its fellows are likely to hang as well, and the client has waited long enough.
      if (error.code() == ErrorCode::timeout) co_return std::nullopt;
    }
  }
}

Task<proto::Pool> WarmPools::set(proto::SetPoolRequest request) {
  proto::PoolSetting setting;
  setting.set_snapshot(pool_name(request.snapshot()));
  setting.set_min(request.min());
  setting.set_max(request.max() == 0 ? request.min() : request.max());
  if (setting.min() > max_size) fail(ErrorCode::invalid_argument, "a pool holds at most ", max_size, " VMs");
  if (setting.max() != setting.min()) fail(ErrorCode::unsupported, "a pool's size is fixed: leave out its maximum");
  SnapshotPtr snapshot;
  co_await workers_.run([&] { snapshot = store_.resolve(setting.snapshot()); });
  launcher_.expect(snapshot);

  const auto pass = co_await settings_writer_.enter();
  co_await save(setting.snapshot(), setting);
  proto::Pool described = describe(apply(setting));
  described.set_snapshot_id(snapshot->id());
  co_return described;
}

Task<> WarmPools::remove(std::string name) {
  name = pool_name(name);
  const auto pass = co_await settings_writer_.enter();
  if (!pools_.contains(name)) fail(ErrorCode::not_found, "there is no pool for ", name, "; see `forkctl pool ls`");
  co_await save(name, std::nullopt);
  const auto pool = pools_.extract(name).mapped();
  pool->removed = true;
  pool->parked.clear();
  pool->changed.notify_all();
}

Task<> WarmPools::save(std::string changed_name, std::optional<proto::PoolSetting> setting) {
  proto::PoolSettings settings;
  for (const auto& [name, pool] : pools_) {
    if (name != changed_name) *settings.add_pools() = pool->setting;
  }
  if (setting) *settings.add_pools() = *setting;
  co_await workers_.run(
      [&] { snapshot::write_checked_file(settings_path_, settings_type, settings.SerializeAsString()); });
}

WarmPools::Pool& WarmPools::apply(const proto::PoolSetting& setting) {
  auto& pool = pools_[setting.snapshot()];
  const bool is_new = !pool;
  if (is_new) pool = std::make_shared<Pool>();
  pool->setting = setting;
  while (pool->parked.size() > setting.min()) pool->parked.pop_front();
  pool->changed.notify_all();
  if (is_new) spawn(executor_, keep_filled(pool));
  return *pool;
}

proto::Pool WarmPools::describe(const Pool& pool) {
  proto::Pool described;
  described.set_snapshot(pool.setting.snapshot());
  if (pool.snapshot) described.set_snapshot_id(pool.snapshot->id());
  described.set_min(pool.setting.min());
  described.set_max(pool.setting.max());
  described.set_parked(pool.parked.size());
  described.set_last_error(pool.last_error);
  return described;
}

proto::PoolList WarmPools::list() const {
  proto::PoolList all;
  for (const auto& [name, pool] : pools_) *all.add_pools() = describe(*pool);
  return all;
}

size_t WarmPools::parked_count() const {
  size_t count = 0;
  for (const auto& [name, pool] : pools_) count += pool->parked.size();
  return count;
}

void WarmPools::names_changed() {
  for (const auto& [name, pool] : pools_) {
    pool->name_is_stale = true;
    pool->changed.notify_all();
  }
}

Task<> WarmPools::keep_filled(std::shared_ptr<Pool> pool) {
  Backoff backoff;
  while (!pool->removed) {
    try {
      if (pool->name_is_stale || !pool->snapshot) {
        co_await follow_name(*pool);
      } else if (pool->parked.size() < pool->setting.min()) {
        co_await park_one(*pool);
        backoff.reset();
      } else {
        co_await pool->changed.wait();
      }
      pool->last_error.clear();
      continue;
    } catch (const std::exception& error) {
      if (pool->last_error != error.what()) spdlog::warn("pool {}: {}", pool->setting.snapshot(), error.what());
      pool->last_error = printable(error.what());
    }
    // Only a new meaning of the name is a reason to try again sooner.
    const auto deadline = Clock::now() + backoff.next();
    for (bool woken = true; woken && !pool->name_is_stale && !pool->removed;) {
      woken = co_await pool->changed.wait(deadline);
    }
  }
}

Task<> WarmPools::follow_name(Pool& pool) {
  pool.name_is_stale = false;
  const std::string name = pool.setting.snapshot();
  SnapshotPtr current;
  std::exception_ptr failure;
  try {
    co_await workers_.run([&] { current = store_.resolve(name); });
  } catch (const Error&) {
    failure = std::current_exception();
  }
  if (current != pool.snapshot) pool.parked.clear();
  pool.snapshot = std::move(current);
  if (failure) std::rethrow_exception(failure);
}

Task<> WarmPools::park_one(Pool& pool) {
  co_await foreground_.give_way();
  Launched launched = co_await launcher_.fork(pool.snapshot, random_id(), Purpose::park);
  co_await pause_vcpus(*launched.vm);
  if (pool.removed || pool.parked.size() >= pool.setting.min()) co_return;
  launched.vm->on_stop([&pool] {
    std::erase_if(pool.parked, [](const Launched& parked) { return parked.vm->stop_reason().has_value(); });
    pool.changed.notify_all();
  });
  pool.parked.push_back(std::move(launched));
}

}  // namespace forkd::pool
