#include "pool/warm_pool.h"

#include <spdlog/spdlog.h>

namespace forkd::pool {
namespace {

constexpr auto resize_interval = std::chrono::milliseconds(500);
constexpr auto shrink_delay = std::chrono::seconds(2);
constexpr auto rest_after_shedding = std::chrono::seconds(5);
// A group makes way for another only after this long. Otherwise many groups would evict each other in turn.
constexpr auto idle_before_eviction = std::chrono::minutes(1);

constexpr const char* no_room = "the host has no room to spare";

Clock::time_point last_request_of(const WarmPool::Stocks::value_type& entry) {
  return entry.second->last_request;
}

}  // namespace

std::shared_ptr<WarmPool> WarmPool::start(const Services& services, const proto::PoolSetting& setting,
                                          SnapshotPtr snapshot, bool automatic) {
  auto pool = std::make_shared<WarmPool>(services, automatic);
  pool->setting_ = setting;
  pool->snapshot_ = std::move(snapshot);
  // The name may have moved since the caller resolved it.
  pool->name_is_stale_ = !automatic;
  spawn_later(services.loops.home(), pool->keep_sized(pool));
  return pool;
}

uint32_t WarmPool::target_of(const ParkedStock& stock, Clock::time_point now) const {
  return stock.sizer.target(now, setting_.min(), setting_.max());
}

proto::Pool WarmPool::describe(const std::optional<std::string>& group) const {
  proto::Pool described;
  described.set_snapshot(setting_.snapshot());
  if (snapshot_) described.set_snapshot_id(snapshot_->id());
  described.set_min(setting_.min());
  described.set_max(setting_.max());
  described.set_automatic(automatic_);
  described.set_last_error(last_error_.empty() && lacks_room_ ? no_room : last_error_);
  for (const auto& [owner, stock] : stocks_) {
    if (group && owner != *group && owner != snapshot::no_group) continue;
    described.set_target(described.target() + target_of(*stock, Clock::now()));
    described.set_parked(described.parked() + stock->size());
    if (owner != snapshot::no_group) described.set_groups(described.groups() + 1);
  }
  described.set_target(std::max(described.target(), setting_.min()));
  return described;
}

void WarmPool::set(const proto::PoolSetting& setting) {
  automatic_ = false;
  setting_ = setting;
  while (setting_.max() == 0 && !stocks_.empty()) drop_group(stocks_.begin());
  for (const auto& [group, stock] : stocks_) {
    while (stock->size() > target_of(*stock, Clock::now())) stock->drop_oldest();
  }
  changed_.notify_all();
}

void WarmPool::serve(const std::string& group, Clock::time_point requested) {
  if (ended_ || setting_.max() == 0) return;
  auto found = stocks_.find(group);
  if (found == stocks_.end()) {
    if (stocks_.size() == max_groups) {
      const auto idlest = std::ranges::min_element(stocks_, {}, last_request_of);
      if (requested - last_request_of(*idlest) < idle_before_eviction) return;
      drop_group(idlest);
    }
    found = stocks_.emplace(group, std::make_shared<ParkedStock>(group)).first;
    changed_.notify_all();
  }
  found->second->last_request = std::max(found->second->last_request, requested);
}

void WarmPool::hand_over(const std::string& group) {
  auto stock = stocks_.extract(snapshot::no_group);
  if (stock.empty()) return;
  stock.key() = stock.mapped()->group = group;
  stock.mapped()->last_request = Clock::now();
  stocks_.insert(std::move(stock));
}

WarmPool::Stocks::iterator WarmPool::drop_group(Stocks::iterator stock) {
  stock->second->clear();
  return stocks_.erase(stock);
}

void WarmPool::drop_groups_idle_since(Clock::time_point since) {
  const auto kept = automatic_ ? stocks_.end() : std::ranges::max_element(stocks_, {}, last_request_of);
  for (auto each = stocks_.begin(); each != stocks_.end();) {
    each = each != kept && last_request_of(*each) <= since ? drop_group(each) : std::next(each);
  }
}

void WarmPool::refill() {
  resize(services_.loops.here());
  if (std::exchange(at_rest_, false)) changed_.notify_all();
}

void WarmPool::replace_dead_vms() {
  for (const auto& [group, stock] : stocks_) {
    if (stock->drop_dead()) changed_.notify_all();
  }
}

void WarmPool::rest() {
  retry_at_ = Clock::now() + rest_after_shedding;
  changed_.notify_all();
}

void WarmPool::follow_name_again() {
  name_is_stale_ = true;
  changed_.notify_all();
}

void WarmPool::end() {
  ended_ = true;
  while (!stocks_.empty()) drop_group(stocks_.begin());
  snapshot_.reset();
  changed_.notify_all();
}

void WarmPool::note_failure(const std::exception& error) {
  const std::string text = printable(error.what());
  // Nobody asked for an automatic pool, so its failure is no cause for alarm.
  const auto level = automatic_ ? spdlog::level::debug : spdlog::level::warn;
  if (last_error_ != text) spdlog::log(level, "pool {}: {}", setting_.snapshot(), text);
  last_error_ = text;
  retry_at_ = Clock::now() + backoff_.next();
  changed_.notify_all();
}

Task<> WarmPool::keep_sized(std::shared_ptr<WarmPool> /*self*/) {
  for (;;) {
    std::unique_lock lock(services_.mutex);
    if (ended_) co_return;
    const std::optional<Clock::time_point> next_look = resize_and_plan_next_look();
    const std::string name = setting_.snapshot();
    lock.unlock();
    if (next_look) {
      co_await changed_.wait(*next_look);
    } else {
      co_await follow_name(name);
    }
  }
}

std::optional<Clock::time_point> WarmPool::resize_and_plan_next_look() {
  if (std::exchange(name_is_stale_, false) || (!snapshot_ && retry_at_ <= Clock::now())) return std::nullopt;
  resize(services_.loops.next());
  const auto now = Clock::now();
  const auto at_minimum = [this](const auto& entry) { return entry.second->size() == setting_.min(); };
  at_rest_ = snapshot_ && std::ranges::all_of(stocks_, at_minimum);
  const auto next_look = at_rest_ ? Clock::time_point::max() : now + resize_interval;
  return retry_at_ > now ? std::min(retry_at_, next_look) : next_look;
}

Task<> WarmPool::follow_name(std::string name) {
  SnapshotPtr current;
  std::optional<Error> failure;
  try {
    co_await services_.workers.run([&] { current = services_.store.resolve(name); });
  } catch (const Error& error) {
    failure = error;
  }
  const std::scoped_lock lock(services_.mutex);
  if (failure) note_failure(*failure);
  if (ended_ || current == snapshot_) co_return;
  for (const auto& [group, stock] : stocks_) stock->clear();
  snapshot_ = std::move(current);
  if (!snapshot_) co_return;
  last_error_.clear();
  backoff_.reset();
  retry_at_ = {};
}

void WarmPool::resize(const Executor& first_loop) {
  if (!snapshot_ || name_is_stale_) return;
  const auto now = Clock::now();
  if (stocks_.empty() && !automatic_) serve(services_.first_group(*this), now);
  for (const auto& [group, stock] : stocks_) {
    // The target falls between any two arrivals, and a VM that went at once would be made again at the next.
    const uint32_t most = target_of(*stock, now - shrink_delay);
    while (stock->size() > most) stock->drop_oldest();
  }

  // The groups share the pool's refills, so that their caches load one after another, and each is counted in time.
  const size_t at_once = last_error_.empty() ? refills_at_once() : 1;
  for (const Executor* loop = &first_loop; launching_ < at_once && retry_at_ <= now; loop = &services_.loops.next()) {
    const auto count = [](const ParkedStock& stock) { return stock.size() + stock.launching(); };
    std::shared_ptr<ParkedStock> emptiest;
    bool lacks_room = false;
    for (const auto& [group, stock] : stocks_) {
      if (count(*stock) >= target_of(*stock, now) || (emptiest && count(*stock) >= count(*emptiest))) continue;
      if (services_.has_room(*this, group)) {
        emptiest = stock;
      } else {
        lacks_room = true;
      }
    }
    if (!emptiest) {
      // This starts no backoff, since one group's lack of room for a cache must not hold up the others' refills.
      if (lacks_room && !lacks_room_ && !automatic_) spdlog::warn("pool {}: {}", setting_.snapshot(), no_room);
      lacks_room_ = lacks_room;
      return;
    }
    ++launching_;
    spawn_later(*loop, refill_one(shared_from_this(), emptiest, emptiest->begin_refill(*loop)));
  }
}

Task<> WarmPool::refill_one(std::shared_ptr<WarmPool> /*self*/, std::shared_ptr<ParkedStock> stock,
                            ParkedStock::RefillPtr refill) {
  try {
    co_await park_into(*stock, *refill);
  } catch (const std::exception& error) {
    const std::scoped_lock lock(services_.mutex);
    if (!refill->cancelled) note_failure(error);
  }
  const std::scoped_lock lock(services_.mutex);
  stock->end_refill(refill);
  --launching_;
  resize(services_.loops.next());
  if (std::exchange(at_rest_, false)) changed_.notify_all();
}

Task<> WarmPool::park_into(ParkedStock& stock, ParkedStock::Refill& refill) {
  const auto start = Clock::now();
  co_await give_way_to_clients();
  std::unique_lock lock(services_.mutex);
  if (refill.cancelled) co_return;
  // Under the lock, since a stock and its cache are handed over to a group together.
  Task<Launch> starting = services_.launcher.start(services_.launcher.open(snapshot_, stock.group), "", Purpose::park);
  const bool unasked = automatic_;
  lock.unlock();

  Launch launch = co_await std::move(starting);
  if (refill.cancelled) co_return;
  refill.vm = launch.vm;
  ParkedVm parked = co_await park(launch, unasked);
  refill.vm.reset();

  lock.lock();
  if (refill.cancelled) co_return;
  stock.sizer.note_refill(Clock::now() - start);
  stock.add(std::move(parked));
  last_error_.clear();
  backoff_.reset();
}

}  // namespace forkd::pool
