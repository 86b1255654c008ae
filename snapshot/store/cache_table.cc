#include "snapshot/store/cache_table.h"

#include <algorithm>
#include <vector>

namespace forkd::snapshot {

CacheTable::Acquired CacheTable::acquire(const std::shared_ptr<const Snapshot>& snapshot, std::vector<Fd> adopted) {
  const auto state = state_.lock();
  std::weak_ptr<MemoryImage>& known = state->images[snapshot.get()];
  if (auto image = known.lock()) return {std::move(image), false};

  adopted.resize(2);
  std::vector caches{cache_of(*state, snapshot->root() ? snapshot->root() : snapshot, std::move(adopted[0]))};
  if (std::ranges::count(snapshot->regions(), Backing::delta, &Region::backing) != 0) {
    caches.push_back(cache_of(*state, snapshot, std::move(adopted[1])));
  }
  auto image = std::make_shared<MemoryImage>(snapshot, std::move(caches), mailbox_);
  known = image;
  return {std::move(image), true};
}

uint64_t CacheTable::uncached_bytes(const Snapshot& snapshot) {
  const Snapshot& root = snapshot.root() ? *snapshot.root() : snapshot;
  bool has_root = false, has_delta = false;
  {
    const auto state = state_.lock();
    has_root = state->caches.contains({root.id(), false});
    has_delta = !snapshot.root() || state->caches.contains({snapshot.id(), true});
  }
  uint64_t pages = 0;
  if (!has_root) {
    for (const Extent& extent : root.index(Space::memory).extents) pages += extent.count;
  }
  if (!has_delta) {
    for (const Region& region : snapshot.regions()) pages += region.backing == Backing::delta ? region.count : 0;
  }
  return pages * page_bytes;
}

std::shared_ptr<Cache> CacheTable::cache_of(State& state, const std::shared_ptr<const Snapshot>& snapshot, Fd adopted) {
  const Key key(snapshot->id(), snapshot->root() != nullptr);
  auto found = state.caches.find(key);
  if (found == state.caches.end()) {
    auto cache = adopted ? std::make_shared<Cache>(*snapshot, janitor_, std::move(adopted))
                         : std::make_shared<Cache>(*snapshot, janitor_);
    found = state.caches.emplace(key, Entry{std::move(cache)}).first;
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
    if (!entry.cache->used()) statistics.unused_cache_bytes += entry.cache->bytes();
  }
}

}  // namespace forkd::snapshot
