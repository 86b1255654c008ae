#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "snapshot/store/cache_table.h"
#include "snapshot/store/filler.h"
#include "snapshot/store/mailbox.h"
#include "snapshot/store/watcher.h"

namespace forkd::snapshot {

// The page server's thread. Each turn it answers new faults, starts reads, stores one chunk and maps a little ahead
// for one VM. No step is long, so a fault never queues behind prefetching.
class PageLoop {
 public:
  PageLoop(const PageServerOptions& options, std::shared_ptr<Mailbox> mailbox, CacheTable& caches);
  PageLoop(const PageLoop&) = delete;
  PageLoop& operator=(const PageLoop&) = delete;
  ~PageLoop();

  // For any thread.
  const std::string& io_uring_problem() const { return filler_.slots().io_uring_problem(); }
  void add_to(PageServerStatistics& statistics) const;

  // For letters from the mailbox.
  void prefetch(const MemoryImage& image);
  void complete(const std::shared_ptr<const MemoryImage>& image, std::function<void(std::exception_ptr)> callback);
  // IDs start at 1.
  void add_watcher(uint64_t id, std::shared_ptr<Watcher> watcher);
  void remove_watcher(uint64_t id);

 private:
  struct Completion {
    std::shared_ptr<const MemoryImage> image;
    std::function<void(std::exception_ptr)> callback;
  };

  void run();
  void take_turn();
  void read_mail();
  void serve_faults(uint64_t id, uint32_t events);
  void announce(const Filler::Outcome& outcome);
  void map_ahead();

  template <typename Step>
  void with_watcher(uint64_t id, Step step);
  void stop_serving(uint64_t id);
  template <typename Predicate>
  void end_completions(const std::exception_ptr& error, Predicate ends);

  Prefetch policy_;
  std::shared_ptr<Mailbox> mailbox_;
  CacheTable& caches_;
  Fd epoll_;
  Filler filler_;

  std::map<uint64_t, std::shared_ptr<Watcher>> watchers_;
  // Their descriptors stay open, so that their VMs keep waiting.
  std::map<uint64_t, std::shared_ptr<Watcher>> failed_;
  std::set<uint64_t> unheard_;  // Have not faulted, and so may not have registered yet.
  std::set<uint64_t> waiting_;  // For a chunk.
  std::deque<uint64_t> mapping_;
  std::vector<uint64_t> stalled_;  // Go back to mapping_ when another chunk is filled.
  std::vector<Completion> completions_;

  int timeout_ms_ = -1;
  uint64_t chunks_filled_ = 0;
  bool stopping_ = false;
  std::atomic<uint64_t> faults_ = 0;
  std::thread thread_;
};

}  // namespace forkd::snapshot
