#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

// Which names of a cache of snapshots have to go for it to fit in a budget.
namespace forkd::snapshot {

struct Evictable {
  std::string name;
  uint64_t used_unix_ns = 0;
  std::vector<std::string> layers;  // Oldest first.
};

using LayerSizes = std::map<std::string, uint64_t>;

// `sizes` has the layers that nothing but these entries needs. An entry counts as used whenever one that is built on
// it is. Those that were used last stay, and so do those that have none of these layers.
std::vector<std::string> choose_evictions(std::vector<Evictable> entries, const LayerSizes& sizes,
                                          uint64_t budget_bytes);

}  // namespace forkd::snapshot
