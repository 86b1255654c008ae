#include "guest-init/files/change_tracker.h"

#include <fcntl.h>
#include <mntent.h>
#include <sys/fanotify.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstring>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/units.h"
#include "files/local_file.h"

namespace forkd::guest {
namespace {

constexpr uint64_t arrivals = FAN_CREATE | FAN_MOVED_TO;
constexpr uint64_t departures = FAN_DELETE | FAN_MOVED_FROM;
// A write through a mapping shows only as FAN_CLOSE_WRITE.
constexpr uint64_t all_changes = arrivals | departures | FAN_MODIFY | FAN_CLOSE_WRITE | FAN_ATTRIB | FAN_ONDIR;

// This limit stops a workload from filling the agent's memory with changed paths.
constexpr size_t max_noted_bytes = 4 * mib;
constexpr size_t max_answer_bytes = 16 * kib;
// While the agent waits between two reads, the kernel merges a file's many writes into one event.
constexpr std::chrono::milliseconds rest_time(20);

size_t memory_for(const std::pair<std::string, std::string>& place) {
  constexpr size_t node_bytes = 128;
  return node_bytes + place.first.size() + place.second.size();
}

template <typename Header>
Header header_of(std::string_view bytes) {
  Header header{};
  std::memcpy(&header, bytes.data(), std::min(bytes.size(), sizeof header));
  return header;
}

// Returns nothing for a file that was created and then removed.
std::optional<proto::FileChange::Kind> net_change(uint64_t first, uint64_t all, bool exists) {
  if (exists) {
    return (first & arrivals) != 0 && (first & departures) == 0 ? proto::FileChange::CREATED
                                                                : proto::FileChange::WRITTEN;
  }
  if ((first & FAN_CREATE) != 0 || (all & departures) == 0) return std::nullopt;
  return proto::FileChange::REMOVED;
}

}  // namespace

ChangeTracker::ChangeTracker(EventLoop& loop)
    : watch_(loop, Watch::For::reading,
             [this] {
               watch_.stop();
               batch_timer_.start(rest_time);
               read_events();
             }),
      batch_timer_(loop, [this] { watch_.start(group_.get()); }) {}

void ChangeTracker::start() {
  if (!group_) {
    group_ = Fd(check(::fanotify_init(FAN_CLASS_NOTIF | FAN_REPORT_DFID_NAME | FAN_NONBLOCK | FAN_CLOEXEC, O_RDONLY),
                      "track changes with fanotify"));
    watch_.start(group_.get());
  }
  const std::unique_ptr<FILE, int (*)(FILE*)> mounts(::setmntent("/proc/self/mounts", "re"), ::endmntent);
  if (!mounts) fail_errno(errno, "list the mounts");
  while (const mntent* mount = ::getmntent(mounts.get())) {
    struct statfs about{};
    if (!std::string_view(mount->mnt_fsname).starts_with("/dev/vd") || ::statfs(mount->mnt_dir, &about) < 0) continue;
    const std::string id(text_of(std::as_bytes(std::span(&about.f_fsid, 1))));
    // A later mount of the same disk shows only a part of it.
    if (!mount_points_.emplace(id, mount->mnt_dir).second) continue;
    check(::fanotify_mark(group_.get(), FAN_MARK_ADD | FAN_MARK_FILESYSTEM, all_changes, AT_FDCWD, mount->mnt_dir),
          "track the changes in ", mount->mnt_dir);
  }
}

void ChangeTracker::stop() {
  if (!group_) return;
  watch_.stop();
  batch_timer_.stop();
  group_.reset();
  mount_points_.clear();
  noted_.clear();
  noted_bytes_ = 0;
  overflowed_ = false;
}

void ChangeTracker::read_events() {
  // The bound covers the kernel's whole queue, and ends the loop if the workload adds events as fast as it reads them.
  constexpr int most_reads = 512;
  std::array<char, 16 * kib> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (int reads = 0; reads < most_reads; ++reads) {
    const ssize_t count = ::read(group_.get(), buffer.data(), buffer.size());
    if (count < 0 && errno == EAGAIN) return;
    for (std::string_view rest(buffer.data(), check(count, "read from fanotify")); !rest.empty();) {
      const size_t size = header_of<fanotify_event_metadata>(rest).event_len;
      note(rest.substr(0, size));
      rest.remove_prefix(size);
    }
  }
}

// fanotify(7): the metadata is followed by a header, the file system's ID, the folder's handle and the name.
void ChangeTracker::note(std::string_view event) {
  const auto metadata = header_of<fanotify_event_metadata>(event);
  if ((metadata.mask & FAN_Q_OVERFLOW) != 0) overflowed_ = true;
  event.remove_prefix(metadata.metadata_len);
  if (header_of<fanotify_event_info_header>(event).info_type != FAN_EVENT_INFO_TYPE_DFID_NAME) return;
  event.remove_prefix(sizeof(fanotify_event_info_header));
  const size_t folder_bytes = sizeof(fsid_t) + sizeof(file_handle) + header_of<uint32_t>(event.substr(sizeof(fsid_t)));
  const std::string_view padded_name = event.substr(folder_bytes);
  Place place(event.substr(0, folder_bytes), padded_name.substr(0, padded_name.find('\0')));

  if (const auto found = noted_.find(place); found != noted_.end()) {
    found->second.all |= metadata.mask;
  } else if (noted_bytes_ >= max_noted_bytes) {
    overflowed_ = true;
  } else {
    noted_bytes_ += memory_for(place);
    noted_.emplace(std::move(place), Events{metadata.mask, metadata.mask});
  }
}

std::string ChangeTracker::path_of(const std::string& folder) const {
  const auto mount_point = mount_points_.find(folder.substr(0, sizeof(fsid_t)));
  if (mount_point == mount_points_.end()) return "";
  const Fd mount(::open(mount_point->second.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(file_handle) std::array<char, sizeof(file_handle) + MAX_HANDLE_SZ> handle{};
  folder.copy(handle.data(), handle.size(), sizeof(fsid_t));
  const Fd opened(::open_by_handle_at(mount.get(), reinterpret_cast<file_handle*>(handle.data()), O_PATH | O_CLOEXEC));
  if (!opened && errno == ESTALE) return "";
  struct stat status{};
  check(::fstat(check(opened.get(), "find a folder in ", mount_point->second), &status), "examine a folder");
  if (status.st_nlink == 0) return "";
  std::string path(PATH_MAX, '\0');
  const ssize_t size = ::readlink(cat("/proc/self/fd/", opened.get()).c_str(), path.data(), path.size());
  path.resize(check(size, "find a folder's path"));
  return path;
}

proto::ChangedPaths ChangeTracker::take() {
  if (!group_) fail(ErrorCode::conflict, "no changes are being tracked");
  read_events();
  proto::ChangedPaths answer;
  std::string folder, folder_path;
  for (size_t bytes = 0; !noted_.empty() && bytes < max_answer_bytes;) {
    const auto entry = noted_.extract(noted_.begin());
    const auto& [handle, name] = entry.key();
    noted_bytes_ -= memory_for(entry.key());
    if (handle != folder) {
      folder = handle;
      folder_path.clear();
      try {
        folder_path = path_of(folder);
      } catch (const Error&) {
        // One path that cannot be found, because it is too long for instance, must not hide the others.
        overflowed_ = true;
      }
    }
    // The removal of a folder stands for all that it held.
    if (folder_path.empty()) continue;
    const std::string path = name == "." ? folder_path : files::join(folder_path, name);
    struct stat status{};
    const bool exists = ::lstat(path.c_str(), &status) == 0 || errno != ENOENT;
    const auto kind = net_change(entry.mapped().first, entry.mapped().all, exists);
    if (!kind) continue;
    proto::FileChange& change = *answer.add_changes();
    change.set_path(path);
    change.set_kind(*kind);
    bytes += path.size();
  }
  answer.set_more(!noted_.empty());
  answer.set_overflowed(std::exchange(overflowed_, false));
  return answer;
}

}  // namespace forkd::guest
