#include "snapshot/store/eviction.h"

#include <algorithm>

namespace forkd::snapshot {

std::vector<std::string> choose_evictions(std::vector<Evictable> entries, const LayerSizes& sizes,
                                          uint64_t budget_bytes) {
  struct Use {
    size_t entries = 0;
    uint64_t latest_unix_ns = 0;
  };
  std::map<std::string, Use> uses;
  uint64_t latest = 0, total = 0;
  for (const Evictable& entry : entries) {
    latest = std::max(latest, entry.used_unix_ns);
    for (const std::string& layer : entry.layers) {
      Use& use = uses[layer];
      if (use.entries++ == 0 && sizes.contains(layer)) total += sizes.at(layer);
      use.latest_unix_ns = std::max(use.latest_unix_ns, entry.used_unix_ns);
    }
  }
  const auto is_counted = [&](const std::string& layer) { return sizes.contains(layer); };
  std::erase_if(entries, [&](const Evictable& entry) { return std::ranges::none_of(entry.layers, is_counted); });
  for (Evictable& entry : entries) entry.used_unix_ns = uses[entry.layers.back()].latest_unix_ns;
  // Of a chain, the end goes first: nothing is freed while it stays.
  std::ranges::sort(entries, {},
                    [](const Evictable& entry) { return std::pair(entry.used_unix_ns, -std::ssize(entry.layers)); });

  std::vector<std::string> evicted;
  for (const Evictable& entry : entries) {
    if (total <= budget_bytes || entry.used_unix_ns == latest) break;
    evicted.push_back(entry.name);
    for (const std::string& layer : entry.layers) {
      if (--uses[layer].entries == 0 && is_counted(layer)) total -= sizes.at(layer);
    }
  }
  return evicted;
}

}  // namespace forkd::snapshot
