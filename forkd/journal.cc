#include "forkd/journal.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/frame.h"
#include "base/units.h"
#include "snapshot/format/checked_file.h"
#include "snapshot/store/data_folder.h"

namespace forkd::daemon {
namespace {

constexpr snapshot::FileType journal_entry_type{"FORKDRUN", 1};
constexpr uint64_t least_rewrite_bytes = 4 * mib;

std::string frame_of(const proto::JournalEntry& entry) {
  std::string frame;
  append_frame(frame, snapshot::wrap_checked(journal_entry_type, entry.SerializeAsString()));
  return frame;
}

}  // namespace

Journal::Journal(const std::string& state_dir)
    : path_(state_dir + "/running"),
      draft_path_(path_ + ".new"),
      boot_id_(read_file("/proc/sys/kernel/random/boot_id")),
      lock_(snapshot::lock_folder(state_dir)),
      file_(open_file(path_, O_RDWR | O_CREAT)),
      rewrite_at_bytes_(least_rewrite_bytes) {
  // The last daemon may have been killed during a rewrite.
  ::unlink(draft_path_.c_str());
  FrameDecoder decoder;
  try {
    for (size_t count = 1; count > 0;) {
      count = read_fully(file_.get(), std::as_writable_bytes(decoder.space()), path_);
      decoder.commit(count);
      while (const auto frame = decoder.next()) {
        proto::JournalEntry entry;
        if (!entry.ParseFromString(snapshot::unwrap_checked(*frame, journal_entry_type, path_).payload)) {
          fail(ErrorCode::damaged, "an entry is malformed");
        }
        file_bytes_ += frame_header_bytes + frame->size();
        entries_.erase(entry.id());
        if (entry.has_vm()) entries_[entry.id()] = entry;
      }
    }
  } catch (const Error& error) {
    if (error.code() != ErrorCode::damaged && error.code() != ErrorCode::invalid_argument) throw;
    // A host that lost power leaves anything at the end, but then it has lost its VMs too.
    spdlog::warn("{} is cut short at byte {}: {}", path_, file_bytes_, error.what());
  }
  check(::ftruncate(file_.get(), static_cast<off_t>(file_bytes_)), "shorten ", path_);
}

std::vector<proto::JournalEntry> Journal::entries() const {
  std::vector<proto::JournalEntry> all;
  for (const auto& [id, entry] : entries_) all.push_back(entry);
  return all;
}

void Journal::put(proto::JournalEntry entry) {
  entry.set_boot_id(boot_id_);
  append(frame_of(entry));
  const std::string id = entry.id();
  entries_[id] = std::move(entry);
  rewrite_if_due();
}

void Journal::erase(const std::string& id) {
  if (entries_.erase(id) == 0) return;
  proto::JournalEntry entry;
  entry.set_id(id);
  try {
    append(frame_of(entry));
  } catch (const Error& error) {
    spdlog::warn("{}", error.what());
  }
  rewrite_if_due();
}

// A write that fails in part is overwritten by the next.
void Journal::append(const std::string& frame) {
  write_at(file_.get(), bytes_of(frame), file_bytes_, path_);
  file_bytes_ += frame.size();
}

void Journal::rewrite_if_due() {
  try {
    if (file_bytes_ > rewrite_at_bytes_) rewrite();
  } catch (const Error& error) {
    ::unlink(draft_path_.c_str());
    spdlog::warn("{}", error.what());
  }
}

void Journal::rewrite() {
  rewrite_at_bytes_ = file_bytes_ + least_rewrite_bytes;
  std::string frames;
  for (const auto& [id, entry] : entries_) frames += frame_of(entry);
  Fd draft = open_file(draft_path_, O_RDWR | O_CREAT | O_TRUNC);
  write_all(draft.get(), bytes_of(frames), draft_path_);
  check(::rename(draft_path_.c_str(), path_.c_str()), "replace ", path_);
  file_ = std::move(draft);
  file_bytes_ = frames.size();
  rewrite_at_bytes_ = 2 * file_bytes_ + least_rewrite_bytes;
}

}  // namespace forkd::daemon
