#include "snapshot/store/cache_table.h"

#include <algorithm>
#include <vector>

namespace forkd::snapshot {

CacheTable::Acquired CacheTable::acquire(const std::shared_ptr<const Snapshot>& snapshot) {
  const auto state = state_.lock();
  std::weak_ptr<MemoryImage>& known = state->images[snapshot.get()];
  if (auto image = known.lock()) return {std::move(image), false};

  std::vector<std::shared_ptr<Cache>> caches{cache_of(*state, snapshot->root() ? snapshot->root() : snapshot)};
  if (std::ranges::count(snapshot->regions(), Backing::delta, &Region::backing) != 0) {
    caches.push_back(cache_of(*state, snapshot));
  }
  auto image = std::make_shared<MemoryImage>(snapshot, std::move(caches), mailbox_);
  known = image;
  return {std::move(image), true};
}

std::shared_ptr<Cache> CacheTable::cache_of(State& state, const std::shared_ptr<const Snapshot>& snapshot) {
  const Key key(snapshot->id(), snapshot->root() != nullptr);
  auto found = state.caches.find(key);
  if (found == state.caches.end()) {
    found = state.caches.emplace(key, Entry{std::make_shared<Cache>(*snapshot, janitor_)}).first;
  }
  Entry& entry = found->second;
  if (entry.snapshot.expired()) {
    entry.snapshot = snapshot;
    snapshot->on_close([weak = std::weak_ptr(mailbox_)] {
      if (const auto mailbox = weak.lock()) mailbox->wake();
    });
  }
  entry.last_use = ++state.clock;
  return entry.cache;
}

void CacheTable::trim_to(std::optional<uint64_t> budget_bytes) {
  std::vector<std::shared_ptr<Cache>> dropped;  // Outlives the lock.
  const auto state = state_.lock();
  std::erase_if(state->images, [](const auto& image) { return image.second.expired(); });

  uint64_t total = 0;
  std::vector<std::map<Key, Entry>::iterator> unused;
  const uint64_t now = ++state->clock;
  for (auto each = state->caches.begin(); each != state->caches.end(); ++each) {
    Entry& entry = each->second;
    total += entry.cache->bytes();
    if (entry.cache->used()) {
      entry.last_use = now;
    } else {
      unused.push_back(each);
    }
  }
  std::ranges::sort(unused, {}, [](auto each) { return each->second.last_use; });
  // Those that nobody can ask for again come first.
  const auto wanted = std::ranges::stable_partition(unused, [](auto each) { return each->second.snapshot.expired(); });
  for (auto each = unused.begin(); each != unused.end(); ++each) {
    if (each >= wanted.begin() && budget_bytes && total <= *budget_bytes) break;
    dropped.push_back(std::move((*each)->second.cache));
    total -= std::min(total, dropped.back()->bytes());
    state->caches.erase(*each);
  }
}

void CacheTable::measure(PageServerStatistics& statistics) {
  const auto state = state_.lock();
  statistics.caches = state->caches.size();
  for (const auto& [key, entry] : state->caches) {
    entry.cache->measure();
    statistics.cache_bytes += entry.cache->bytes();
  }
}

}  // namespace forkd::snapshot
