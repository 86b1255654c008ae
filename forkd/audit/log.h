#pragma once

#include <map>
#include <mutex>

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "base/async/workers.h"
#include "base/units.h"
#include "forkd/audit/segments.h"

namespace forkd::audit {

// Takes records from any loop, and has a thread of its own write them in batches. Each tenant has its own files
// and its own backlog, so none can push out another's records.
class Log {
 public:
  struct Limits {
    uint64_t keep_bytes = 0;
    // With this much unwritten, keep_up() waits for the disk.
    size_t behind_bytes = 1 * mib;
    // With this much, records are only counted.
    size_t backlog_bytes = 64 * mib;
  };

  // If the last daemon did not close the log, each tenant's gets a record that says so.
  Log(const Executor& executor, std::string folder, const Limits& limits);

  const std::string& folder() const { return folder_; }

  // Takes what make_record() gives. It neither waits nor fails.
  void append(const std::string& tenant, std::string record);
  // Whether a record would now only be counted.
  bool is_full(const std::string& tenant);
  // Call before anything that will need records. Throws a Refusal if too many wait and cannot be written.
  Task<> keep_up(const std::string& tenant);
  // Tries to write all that was appended so far.
  Task<> flush();
  // Why some of the tenant's records, or with no name anyone's, are not in the files. Empty after a flush that worked.
  std::string problem(const std::string& tenant) const;
  // Flushes and syncs.
  Task<> close();

 private:
  struct Queue {
    std::deque<std::string> waiting;
    size_t bytes = 0;  // Those in `writing` included.
    uint64_t lost = 0;
    std::string problem;

    // The writer's thread has these while it runs.
    SegmentWriter files;
    std::deque<std::string> writing;
    std::string latest_problem;
  };

  // These two need the lock.
  Queue& queue_of(const std::string& tenant);
  void add_record(const std::string& tenant, std::string record);

  bool has_fresh_records() const;
  bool is_behind(const std::string& tenant);
  std::string marker_path() const { return folder_ + "/.open"; }
  Task<> write_batch(bool sync);
  void write_queue(Queue& queue, bool sync);
  void settle(const std::string& tenant, Queue& queue);
  Task<> write_as_records_come();

  std::string folder_;
  Limits limits_;
  mutable std::mutex mutex_;  // For the next two.
  std::map<std::string, Queue> queues_;
  bool fresh_records_ = false;
  bool marked_open_ = false;  // The writer's.
  Wakeup appended_;
  Semaphore turn_{1};
  Workers writer_{1};
};

}  // namespace forkd::audit
