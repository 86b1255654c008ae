#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/fd.h"
#include "proto/sandbox.pb.h"

namespace forkd::daemon {

// The running sandboxes, in a file from which the next daemon adopts them. Each change is one write. Nothing is
// synced, because no VM outlives the host's page cache.
class Journal {
 public:
  // Locks the state folder against a second daemon, and reads what the last one left.
  explicit Journal(const std::string& state_dir);

  std::vector<proto::JournalEntry> entries() const;
  bool from_this_boot(const proto::JournalEntry& entry) const { return entry.boot_id() == boot_id_; }

  void put(proto::JournalEntry entry);
  // Never throws: an entry that stays names a process that has ended, and is passed over.
  void erase(const std::string& id);

 private:
  void append(const std::string& frame);
  // Never throws, since the file is whole without it.
  void rewrite_if_due();
  void rewrite();

  std::string path_;
  std::string draft_path_;
  std::string boot_id_;
  Fd lock_;
  Fd file_;
  uint64_t file_bytes_ = 0;
  uint64_t rewrite_at_bytes_ = 0;
  std::map<std::string, proto::JournalEntry> entries_;
};

}  // namespace forkd::daemon
