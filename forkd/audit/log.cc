#include "forkd/audit/log.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folders.h"
#include "forkd/audit/record.h"
#include "proto/errors.h"

namespace forkd::audit {
namespace {

using namespace std::chrono_literals;

// Records gather for this long, so that the writer never wakes while the client that caused one still waits.
constexpr auto batch_time = 50ms;
constexpr auto retry_time = 1s;
constexpr auto sync_time = 5s;

size_t bytes_in(const std::deque<std::string>& records) {
  size_t bytes = 0;
  for (const std::string& record : records) bytes += record.size();
  return bytes;
}

}  // namespace

Log::Log(const Executor& executor, std::string folder, const Limits& limits)
    : folder_(std::move(folder)),
      limits_(limits),
      marked_open_(::access(marker_path().c_str(), F_OK) == 0),
      appended_(executor) {
  spawn(executor, write_as_records_come());
  if (!marked_open_) return;
  try {
    const Fields why{{"reason", "the daemon did not stop cleanly, so its last records may be missing"}};
    for (const std::string& tenant : list_tenants(folder_)) append(tenant, make_record(tenant, "lost", why));
  } catch (const std::exception& error) {
    spdlog::error("the audit log was not closed, and cannot be told so: {}", error.what());
  }
}

Log::Queue& Log::queue_of(const std::string& tenant) {
  if (const auto found = queues_.find(tenant); found != queues_.end()) return found->second;
  return queues_.emplace(tenant, Queue{.files = {folder_, tenant, limits_.keep_bytes}}).first->second;
}

bool Log::is_full(const std::string& tenant) {
  const std::scoped_lock lock(mutex_);
  return queue_of(tenant).bytes >= limits_.backlog_bytes;
}

bool Log::is_behind(const std::string& tenant) {
  const std::scoped_lock lock(mutex_);
  return queue_of(tenant).bytes >= limits_.behind_bytes;
}

bool Log::has_fresh_records() const {
  const std::scoped_lock lock(mutex_);
  return fresh_records_;
}

void Log::append(const std::string& tenant, std::string record) {
  const std::scoped_lock lock(mutex_);
  add_record(tenant, std::move(record));
}

void Log::add_record(const std::string& tenant, std::string record) {
  Queue& queue = queue_of(tenant);
  if (queue.bytes >= limits_.backlog_bytes) {
    if (++queue.lost == 1) spdlog::error("the audit log of {} is so far behind that records are lost", tenant);
    return;
  }
  queue.bytes += record.size();
  queue.waiting.push_back(std::move(record));
  if (!std::exchange(fresh_records_, true)) appended_.notify_all();
}

Task<> Log::keep_up(const std::string& tenant) {
  if (!is_behind(tenant)) co_return;
  co_await flush();
  if (const std::string why = problem(tenant); is_behind(tenant) && !why.empty()) {
    throw Refusal("audit", cat(why, "; sandboxes can only be paused or removed until that is mended"), retry_time);
  }
}

Task<> Log::flush() {
  co_await write_batch(false);
  // That may have made room for the count of those that were lost.
  if (has_fresh_records()) co_await write_batch(false);
}

std::string Log::problem(const std::string& tenant) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, queue] : queues_) {
    if (queue.problem.empty() || (!tenant.empty() && name != tenant)) continue;
    return cat(format_size(queue.bytes), " of audit records wait in memory: ", queue.problem);
  }
  return "";
}

Task<> Log::close() {
  co_await flush();
  co_await write_batch(true);
  if (const std::string left = problem(""); !left.empty()) co_return spdlog::error("{}; they are lost", left);
  const auto permit = co_await turn_.acquire();
  if (has_fresh_records()) co_return;
  ::unlink(marker_path().c_str());
  marked_open_ = false;
}

Task<> Log::write_batch(bool sync) {
  const auto permit = co_await turn_.acquire();
  std::unique_lock lock(mutex_);
  fresh_records_ = false;
  std::map<std::string, Queue*> due;
  for (auto& [tenant, queue] : queues_) {
    std::ranges::move(std::exchange(queue.waiting, {}), std::back_inserter(queue.writing));
    if (sync || !queue.writing.empty() || !queue.problem.empty()) due[tenant] = &queue;
  }
  if (due.empty()) co_return;
  lock.unlock();
  co_await writer_.run([&] {
    for (const auto& [tenant, queue] : due) write_queue(*queue, sync);
  });
  lock.lock();
  for (const auto& [tenant, queue] : due) settle(tenant, *queue);
}

void Log::write_queue(Queue& queue, bool sync) {
  try {
    if (!marked_open_) {
      make_folders(folder_);
      replace_file(marker_path(), "");
      marked_open_ = true;
    }
    queue.files.write(queue.writing);
    if (sync) queue.files.sync();
    queue.latest_problem.clear();
  } catch (const std::exception& error) {
    queue.latest_problem = error.what();
  }
}

void Log::settle(const std::string& tenant, Queue& queue) {
  if (queue.problem.empty() && !queue.latest_problem.empty()) {
    spdlog::error("the audit records of {} wait in memory: {}", tenant, queue.latest_problem);
  } else if (!queue.problem.empty() && queue.latest_problem.empty()) {
    spdlog::info("the audit records of {} are written again", tenant);
  }
  const std::string before = std::exchange(queue.problem, queue.latest_problem);
  queue.bytes = bytes_in(queue.writing) + bytes_in(queue.waiting);
  if (queue.lost == 0 || queue.bytes >= limits_.backlog_bytes) return;
  const Fields fields{{"records", std::exchange(queue.lost, 0)},
                      {"reason", before.empty() ? "the disk did not keep up" : before}};
  add_record(tenant, make_record(tenant, "lost", fields));
}

Task<> Log::write_as_records_come() {
  constexpr auto never = Clock::time_point::max();
  for (auto sync_due = never;;) {
    if (!problem("").empty()) {
      co_await sleep_for(retry_time);
    } else if (!has_fresh_records()) {
      co_await appended_.wait(sync_due);
    }
    if (has_fresh_records()) co_await sleep_for(batch_time);
    const bool sync = Clock::now() >= sync_due;
    sync_due = sync ? never : std::min(sync_due, Clock::now() + sync_time);
    co_await write_batch(sync);
  }
}

}  // namespace forkd::audit
