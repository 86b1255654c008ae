#include "pool/warm_pools.h"

#include <spdlog/spdlog.h>

#include "pool/guest_command.h"
#include "snapshot/format/message_file.h"

namespace forkd::pool {
namespace {

constexpr snapshot::FileType settings_type{"FORKDPOL", 1};

constexpr auto resize_interval = std::chrono::milliseconds(500);
constexpr auto shrink_delay = std::chrono::seconds(2);
constexpr auto rest_after_shedding = std::chrono::seconds(5);

std::string pool_name(const std::string& name_or_id) {
  return snapshot::is_snapshot_id(name_or_id) ? name_or_id : snapshot::canonical_name(name_or_id);
}

// A clone pays a fault for each page that it touches first. This pays for those that a claim and any first command
// will touch, and leaves the guest's processes frozen.
Task<> rehearse_claim(Vm& vm, const proto::SnapshotDescription& description) {
  const auto thawed = thaw(vm);
  co_await thawed.get(agent_answer_limit);
  co_await run_empty_command(vm, description);
  const auto frozen = freeze(vm);
  co_await frozen.get(agent_answer_limit);
}

}  // namespace

WarmPools::WarmPools(Executor executor, Launcher& launcher, Foreground& foreground, snapshot::Store& store,
                     Workers& workers, std::string settings_path, HasRoom has_room)
    : executor_(std::move(executor)),
      launcher_(launcher),
      foreground_(foreground),
      store_(store),
      workers_(workers),
      settings_path_(std::move(settings_path)),
      has_room_(std::move(has_room)) {
  const auto settings =
      snapshot::read_message_file<proto::PoolSettings>(settings_path_, settings_type, "set the pools again");
  for (const auto& setting : settings.pools()) apply(setting);
}

Task<WarmPools::Claim> WarmPools::claim(SnapshotPtr snapshot, Launcher::Meanwhile meanwhile) {
  Claim claim;
  std::shared_ptr<Pool> pool;
  for (const auto& [name, each] : pools_) {
    if (each->snapshot == snapshot && (!pool || pool->parked.empty())) pool = each;
  }
  if (!pool) co_return claim;
  claim.has_pool = true;
  pool->sizer.note_arrival(Clock::now());
  const OnExit refill([&pool] { pool->changed.notify_all(); });

  while (!claim.launched && pool->snapshot == snapshot && !pool->parked.empty()) {
    Launched claimed = std::move(pool->parked.back().launched);
    pool->parked.pop_back();
    claimed.vm->on_stop(nullptr);
    claimed.tier = proto::Sandbox::CLAIM;
    const auto hold = foreground_.hold();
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
      claimed.vm->favour_next_command(foreground_);
      claim.launched = std::move(claimed);
    } catch (const Error& error) {
      spdlog::warn("a parked VM of {} failed when claimed: {}", pool->setting.snapshot(), error.what());
      // Its fellows are likely to hang as well, and the client has waited long enough.
      if (error.code() == ErrorCode::timeout) break;
    }
  }
  co_return claim;
}

Task<proto::Pool> WarmPools::set(proto::SetPoolRequest request) {
  proto::PoolSetting setting;
  setting.set_snapshot(pool_name(request.snapshot()));
  setting.set_min(request.min());
  setting.set_max(request.max() == 0 ? request.min() : request.max());
  if (setting.max() < setting.min()) fail(ErrorCode::invalid_argument, "a pool's maximum cannot be below its minimum");
  if (setting.max() > max_size) fail(ErrorCode::invalid_argument, "a pool holds at most ", max_size, " VMs");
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
  pools_.extract(name).mapped()->end();
}

void WarmPools::stop() {
  for (const auto& [name, pool] : pools_) pool->end();
}

void WarmPools::Pool::end() {
  removed = true;
  parked.clear();
  changed.notify_all();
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
  while (pool->parked.size() > pool->target()) pool->parked.pop_front();
  pool->changed.notify_all();
  if (is_new) spawn(executor_, keep_sized(pool));
  return *pool;
}

proto::Pool WarmPools::describe(const Pool& pool) {
  proto::Pool described;
  described.set_snapshot(pool.setting.snapshot());
  if (pool.snapshot) described.set_snapshot_id(pool.snapshot->id());
  described.set_min(pool.setting.min());
  described.set_max(pool.setting.max());
  described.set_target(pool.target());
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

uint64_t WarmPools::parked_bytes() const {
  uint64_t bytes = 0;
  for (const auto& [name, pool] : pools_) {
    for (const Parked& parked : pool->parked) bytes += parked.bytes;
  }
  return bytes;
}

void WarmPools::names_changed() {
  for (const auto& [name, pool] : pools_) {
    pool->name_is_stale = true;
    pool->changed.notify_all();
  }
}

uint64_t WarmPools::shed(uint64_t bytes) {
  uint64_t freed = 0;
  while (freed < bytes && parked_count() > 0) {
    Pool& pool =
        *std::ranges::max_element(pools_, {}, [](const auto& entry) { return entry.second->parked.size(); })->second;
    freed += pool.parked.front().bytes;
    pool.parked.pop_front();
    // Otherwise the memory that this frees would start a refill.
    pool.retry_at = Clock::now() + rest_after_shedding;
    pool.changed.notify_all();
  }
  return freed;
}

void WarmPools::note_failure(Pool& pool, const std::exception& error) {
  const std::string text = printable(error.what());
  if (pool.last_error != text) spdlog::warn("pool {}: {}", pool.setting.snapshot(), text);
  pool.last_error = text;
  pool.retry_at = Clock::now() + pool.backoff.next();
}

Task<> WarmPools::keep_sized(std::shared_ptr<Pool> pool) {
  while (!pool->removed) {
    if (pool->name_is_stale || (!pool->snapshot && pool->retry_at <= Clock::now())) {
      co_await follow_name(*pool);
      continue;
    }
    if (pool->snapshot) resize(pool);
    const auto now = Clock::now();
    const bool at_rest = pool->parked.size() == pool->setting.min() && pool->snapshot;
    const auto next_look = at_rest ? Clock::time_point::max() : now + resize_interval;
    co_await pool->changed.wait(pool->retry_at > now ? std::min(pool->retry_at, next_look) : next_look);
  }
}

void WarmPools::resize(const std::shared_ptr<Pool>& pool) {
  const uint32_t target = pool->target();
  // The target falls between any two arrivals, and a VM that went at once would be made again at the next.
  const uint32_t most = pool->sizer.target(Clock::now() - shrink_delay, pool->setting.min(), pool->setting.max());
  while (pool->parked.size() > most) pool->parked.pop_front();

  const size_t at_once = pool->last_error.empty() ? refills_at_once() : 1;
  while (pool->parked.size() + pool->launching < target && pool->launching < at_once &&
         pool->retry_at <= Clock::now()) {
    if (!has_room_(*pool->snapshot))
      return note_failure(*pool, Error(ErrorCode::exhausted, "the host has no room to spare"));
    ++pool->launching;
    spawn(executor_, park_one(pool));
  }
}

Task<> WarmPools::follow_name(Pool& pool) {
  pool.name_is_stale = false;
  const std::string name = pool.setting.snapshot();
  SnapshotPtr current;
  try {
    co_await workers_.run([&] { current = store_.resolve(name); });
  } catch (const Error& error) {
    note_failure(pool, error);
  }
  if (current == pool.snapshot) co_return;
  pool.parked.clear();
  pool.snapshot = std::move(current);
  if (!pool.snapshot) co_return;
  pool.last_error.clear();
  pool.backoff.reset();
  pool.retry_at = {};
}

Task<> WarmPools::park_one(std::shared_ptr<Pool> pool) {
  const SnapshotPtr snapshot = pool->snapshot;
  const auto start = Clock::now();
  try {
    if (snapshot) {
      co_await foreground_.give_way();
      Launched launched = co_await launcher_.fork(snapshot, "", Purpose::park);
      co_await rehearse_claim(*launched.vm, snapshot->description());
      co_await pause_vcpus(*launched.vm);
      pool->sizer.note_refill(Clock::now() - start);
      pool->last_error.clear();
      pool->backoff.reset();
      launched.vm->on_stop([&owner = *pool] {
        std::erase_if(owner.parked, [](const Parked& parked) { return parked.launched.vm->stop_reason().has_value(); });
        owner.changed.notify_all();
      });
      const uint64_t bytes = measure_usage(launched.vm->pid(), -1).private_bytes;
      if (!pool->removed && pool->snapshot == snapshot) pool->parked.emplace_back(std::move(launched), bytes);
    }
  } catch (const std::exception& error) {
    if (pool->snapshot == snapshot) note_failure(*pool, error);
  }
  --pool->launching;
  pool->changed.notify_all();
}

}  // namespace forkd::pool
