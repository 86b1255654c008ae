#include "snapshot/store/cache_table.h"

#include <sys/stat.h>

#include <algorithm>
#include <vector>

namespace forkd::snapshot {
namespace {

// A closed group has the VMs that map one root's cache already. No tenant is in it, so no other VM can join them.
std::string closed_group_of(int root_cache) {
  struct stat status{};
  check(::fstat(root_cache, &status), "examine a page cache");
  return cat(mixed_group, status.st_ino);
}

bool is_closed(const std::string& group) {
  return group.starts_with(mixed_group);
}

// Of the root's cache if the snapshot is a root, and otherwise of its delta.
uint64_t full_cache_bytes(const Snapshot& snapshot) {
  uint64_t pages = 0;
  if (snapshot.root()) {
    for (const Region& region : snapshot.regions()) pages += region.backing == Backing::delta ? region.count : 0;
  } else {
    for (const Extent& extent : snapshot.index(Space::memory).extents) pages += extent.count;
  }
  return pages * page_bytes;
}

}  // namespace

CacheTable::Acquired CacheTable::acquire(const std::shared_ptr<const Snapshot>& snapshot, std::string group,
                                         std::vector<Fd> adopted) {
  const auto state = state_.lock();
  if (!adopted.empty()) {
    std::string closed = closed_group_of(adopted[0].get());
    const auto own = state->caches.find({snapshot->root_or_self().id(), group});
    const bool has_another = own != state->caches.end() && closed_group_of(own->second.cache->read_only_fd()) != closed;
    if (group == mixed_group || has_another) group = std::move(closed);
  }
  std::weak_ptr<MemoryImage>& known = state->images[{snapshot.get(), group}];
  if (auto image = known.lock()) return {std::move(image), false};

  adopted.resize(2);
  std::vector caches{cache_of(*state, snapshot->root() ? snapshot->root() : snapshot, group, std::move(adopted[0]))};
  if (std::ranges::count(snapshot->regions(), Backing::delta, &Region::backing) != 0) {
    caches.push_back(cache_of(*state, snapshot, group, std::move(adopted[1])));
  }
  auto image = std::make_shared<MemoryImage>(snapshot, std::move(caches), mailbox_);
  known = image;
  return {std::move(image), true};
}

uint64_t CacheTable::uncached_bytes(const Snapshot& snapshot, const std::string& group) {
  const Snapshot& root = snapshot.root_or_self();
  bool has_root = false, has_delta = false;
  {
    const auto state = state_.lock();
    has_root = state->caches.contains({root.id(), group});
    has_delta = !snapshot.root() || state->caches.contains({root.id(), group, snapshot.id()});
  }
  return (has_root ? 0 : full_cache_bytes(root)) + (has_delta ? 0 : full_cache_bytes(snapshot));
}

std::string CacheTable::only_group_on(const Snapshot& snapshot) {
  const std::string& root_id = snapshot.root_or_self().id();
  const auto state = state_.lock();
  std::vector<std::string> groups;
  for (const auto& [key, entry] : state->caches) {
    if (key.root_id == root_id && key.delta_id.empty() && entry.cache->used() && !is_closed(key.group)) {
      groups.push_back(key.group);
    }
  }
  return groups.size() == 1 ? groups.front() : no_group;
}

void CacheTable::hand_over(const Snapshot& snapshot, const std::string& group) {
  const std::string& root_id = snapshot.root_or_self().id();
  std::vector<std::shared_ptr<Cache>> replaced;  // Outlives the lock.
  const auto state = state_.lock();
  auto& caches = state->caches;
  const auto unowned = caches.find({root_id, no_group}), own = caches.find({root_id, group});
  if (unowned == caches.end()) return;
  // Whoever uses a delta uses its root too, so none of the group's caches that this replaces is in use.
  const bool keeps_own = own != caches.end() && own->second.cache->used();
  const std::string heir = keeps_own ? closed_group_of(unowned->second.cache->read_only_fd()) : group;
  for (;;) {
    const auto next = caches.lower_bound({root_id, no_group});
    if (next == caches.end() || next->first.root_id != root_id || next->first.group != no_group) break;
    auto moved = caches.extract(next);
    moved.key().group = heir;
    replaced.push_back(std::exchange(caches[moved.key()], std::move(moved.mapped())).cache);
  }
  // These images now lead to the heir's caches. Those of other roots are simply made again.
  std::erase_if(state->images, [](const auto& image) { return image.first.second == no_group; });
}

std::shared_ptr<Cache> CacheTable::cache_of(State& state, const std::shared_ptr<const Snapshot>& snapshot,
                                            const std::string& group, Fd adopted) {
  const Key key{snapshot->root_or_self().id(), group, snapshot->root() ? snapshot->id() : ""};
  auto found = state.caches.find(key);
  if (found == state.caches.end()) {
    auto cache = adopted ? std::make_shared<Cache>(*snapshot, janitor_, std::move(adopted))
                         : std::make_shared<Cache>(*snapshot, janitor_);
    found = state.caches.emplace(key, Entry{std::move(cache), full_cache_bytes(*snapshot)}).first;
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
  // Those that no tenant can ask for come first.
  const auto wanted = std::ranges::stable_partition(unused, [](auto each) {
    return each->second.snapshot.expired() || is_closed(each->first.group) || each->first.group == no_group;
  });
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
    if (!entry.cache->used()) {
      statistics.unused_cache_bytes += entry.cache->bytes();
    } else if (!entry.cache->complete()) {
      statistics.unfilled_cache_bytes += entry.full_bytes - std::min(entry.full_bytes, entry.cache->bytes());
    }
  }
}

}  // namespace forkd::snapshot
