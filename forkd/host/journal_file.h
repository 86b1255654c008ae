#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/fd.h"
#include "proto/sandbox.pb.h"

namespace forkd::daemon {

// The running sandboxes, in a file from which the next daemon adopts them. Each change is appended in one write.
// Nothing is synced, because no VM outlives the host's page cache.
//
// A sandbox's variables may be secrets, so an entry that has any is overwritten with zeros once a later one replaces
// it.
class JournalFile {
 public:
  // Locks the state folder against a second daemon, and reads what the last one left.
  explicit JournalFile(const std::string& state_dir);

  std::vector<proto::JournalEntry> entries() const;
  // Any thread may call this one.
  bool from_this_boot(const proto::JournalEntry& entry) const { return entry.boot_id() == boot_id_; }

  // It adds the boot's ID to the entry.
  void put(proto::JournalEntry& entry);
  // Never throws: an entry that stays names a process that has ended, and is passed over.
  void erase(const std::string& id);
  // Drops the entries that later ones have replaced. It never throws, since the file is whole without that.
  void rewrite_if_due();

 private:
  // Where a frame's payload lies in the file.
  struct Extent {
    uint64_t offset = 0;
    size_t bytes = 0;
  };
  struct Stored {
    std::string entry;  // Serialised, which is far smaller.
    bool has_secrets = false;
    Extent extent;
  };

  void load(std::string_view payload, Extent extent);
  Extent append(const std::string& frame);
  // These two never throw. The first drops the sandbox's entry, if it has one.
  void retire(const std::string& id);
  void blank(Extent extent);
  void rewrite();

  std::string path_;
  std::string draft_path_;
  std::string boot_id_;
  Fd lock_;
  Fd file_;
  uint64_t file_bytes_ = 0;
  uint64_t rewrite_at_bytes_ = 0;
  std::map<std::string, Stored> entries_;
};

}  // namespace forkd::daemon
