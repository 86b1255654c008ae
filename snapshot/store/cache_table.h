#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "base/locked.h"
#include "snapshot/store/cache.h"
#include "snapshot/store/mailbox.h"
#include "snapshot/store/page_server.h"

namespace forkd::snapshot {

// Which caches exist, and which of them go when. Safe on any thread.
class CacheTable {
 public:
  struct Acquired {
    std::shared_ptr<MemoryImage> image;
    bool is_new;
  };

  CacheTable(uint64_t budget_bytes, std::shared_ptr<Mailbox> mailbox)
      : budget_bytes_(budget_bytes), mailbox_(std::move(mailbox)) {}

  // PageServer describes these four.
  Acquired acquire(const std::shared_ptr<const Snapshot>& snapshot, std::string group, std::vector<Fd> adopted);
  uint64_t uncached_bytes(const Snapshot& snapshot, const std::string& group);
  std::string only_group_on(const Snapshot& snapshot);
  void hand_over(const Snapshot& snapshot, const std::string& group);

  // Drops unused caches: all that no tenant can ask for, and others until the rest fit the budget.
  void trim() { trim_to(budget_bytes_); }
  void drop_unused() { trim_to(std::nullopt); }
  void wait_until_freed() { janitor_->wait(); }

  void measure(PageServerStatistics& statistics);

 private:
  struct Entry {
    std::shared_ptr<Cache> cache;
    uint64_t full_bytes = 0;
    std::weak_ptr<const Snapshot> snapshot;
    uint64_t last_use = 0;
  };
  struct Key {
    std::string root_id;  // A child whose root is lost opens as a root.
    std::string group;
    std::string delta_id;  // Empty for the root's own cache.

    auto operator<=>(const Key&) const = default;
  };
  struct State {
    std::map<Key, Entry> caches;
    std::map<std::pair<const Snapshot*, std::string>, std::weak_ptr<MemoryImage>> images;
    uint64_t clock = 0;
  };

  std::shared_ptr<Cache> cache_of(State& state, const std::shared_ptr<const Snapshot>& snapshot,
                                  const std::string& group, Fd adopted);
  void trim_to(std::optional<uint64_t> budget_bytes);

  uint64_t budget_bytes_;
  std::shared_ptr<Mailbox> mailbox_;
  std::shared_ptr<Janitor> janitor_ = std::make_shared<Janitor>();
  Locked<State> state_;
};

}  // namespace forkd::snapshot
