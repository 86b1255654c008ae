#pragma once

#include "base/async/workers.h"
#include "forkd/host/journal_file.h"

namespace forkd::daemon {

// The journal's file behind a thread of its own, which makes the changes in the order in which they were asked for.
// Any thread may use it.
class Journal {
 public:
  explicit Journal(const std::string& state_dir) : file_(state_dir), inherited_(file_.entries()) {}

  // What the last daemon left. The second is for recovery, and leaves nothing behind.
  const std::vector<proto::JournalEntry>& inherited() const { return inherited_; }
  std::vector<proto::JournalEntry> take_inherited() { return std::exchange(inherited_, {}); }
  bool from_this_boot(const proto::JournalEntry& entry) const { return file_.from_this_boot(entry); }

  Task<> put(std::vector<proto::JournalEntry> entries) {
    co_await writer_.run([&] {
      for (proto::JournalEntry& entry : entries) file_.put(std::move(entry));
    });
  }
  void erase(std::string id) {
    writer_.post([this, id = std::move(id)] { file_.erase(id); });
  }
  // Returns once the earlier changes have been made.
  Task<> flush() {
    return writer_.run([] {});
  }

 private:
  JournalFile file_;
  std::vector<proto::JournalEntry> inherited_;
  Workers writer_{1};
};

}  // namespace forkd::daemon
