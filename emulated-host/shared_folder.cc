#include "emulated-host/shared_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/error.h"
#include "emulated-host/job.h"

namespace forkd::emulated {
namespace {

using Refusal = SharedFolder::Refusal;

// How long the emulated host trusts a name or attribute. Asking again costs it about a millisecond.
constexpr double cache_seconds = 10;

template <typename Result>
Result or_refuse(Result result) {
  if (result < 0) throw Refusal{errno};
  return result;
}

bool same_file(const struct stat& one, const struct stat& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino && ((one.st_mode ^ other.st_mode) & S_IFMT) == 0;
}

// The emulated host mounts its own over these, and ours would show it this process's memory.
bool is_hidden(const std::string& folder) {
  return folder == "/proc" || folder == "/sys" || folder == "/dev";
}

// Several file systems appear as one, and programs take equal inode numbers to mean one file. The emulated host gets
// neither this machine's device numbers nor its block sizes.
struct stat as_shown(struct stat status) {
  constexpr int device_shift = 44;
  status.st_ino ^= status.st_dev << device_shift;
  status.st_rdev = 0;
  status.st_blksize = 0;
  return status;
}

std::string reply_buffer(size_t size) {
  if (size > max_fuse_message_bytes / 2) throw Refusal{EINVAL};
  return std::string(size, '\0');
}

}  // namespace

SharedFolder::SharedFolder(const std::string& root) {
  Node& top = nodes_[FUSE_ROOT_ID];
  top.path = root;
  check(::stat(root.c_str(), &top.status), "share ", root);
}

SharedFolder::Node& SharedFolder::node(fuse_ino_t id) {
  const auto found = nodes_.find(id);
  if (found == nodes_.end()) throw Refusal{ESTALE};
  return found->second;
}

int SharedFolder::handle(uint64_t number) const {
  const auto found = handles_.find(number);
  if (found == handles_.end()) throw Refusal{EBADF};
  return found->second.get();
}

void SharedFolder::look_up(fuse_req_t request, fuse_ino_t parent_id, std::string_view name) {
  const Node& parent = node(parent_id);
  if (!S_ISDIR(parent.status.st_mode)) throw Refusal{ENOTDIR};
  if (name.empty() || name == "." || name == ".." || name.find('/') != std::string_view::npos) throw Refusal{EINVAL};
  if (is_hidden(parent.path)) throw Refusal{ENOENT};
  const std::string path = cat(parent.path, parent.path.ends_with('/') ? "" : "/", name);

  // With no node, this says that the name does not exist, in a way that the kernel may remember.
  fuse_entry_param entry{.attr_timeout = cache_seconds, .entry_timeout = cache_seconds};
  if (struct stat status{}; ::lstat(path.c_str(), &status) == 0) {
    // A replaced file is a new node, so that a rebuild cannot change the pages of a program that is running.
    fuse_ino_t& id = ids_by_path_[path];
    if (id == 0 || !same_file(node(id).status, status)) id = ++last_id_;
    Node& child = nodes_[id];
    child = {path, status, child.lookups + 1};
    entry.ino = id;
    entry.attr = as_shown(status);
  } else if (errno != ENOENT) {
    throw Refusal{errno};
  }
  ::fuse_reply_entry(request, &entry);
}

void SharedFolder::forget(fuse_req_t request, fuse_ino_t id, uint64_t lookups) {
  ::fuse_reply_none(request);
  const auto found = nodes_.find(id);
  if (found == nodes_.end() || id == FUSE_ROOT_ID) return;
  Node& forgotten = found->second;
  forgotten.lookups -= std::min(lookups, forgotten.lookups);
  if (forgotten.lookups > 0) return;
  const auto named = ids_by_path_.find(forgotten.path);
  if (named != ids_by_path_.end() && named->second == id) ids_by_path_.erase(named);
  nodes_.erase(found);
}

void SharedFolder::attributes(fuse_req_t request, fuse_ino_t id, fuse_file_info* /*file*/) {
  Node& known = node(id);
  // A file that has lost its name may still be open, and keeps the attributes that it last had.
  struct stat status{};
  if (::lstat(known.path.c_str(), &status) == 0 && same_file(known.status, status)) known.status = status;
  status = as_shown(known.status);
  ::fuse_reply_attr(request, &status, cache_seconds);
}

void SharedFolder::read_link(fuse_req_t request, fuse_ino_t id) {
  std::string target(PATH_MAX, '\0');
  target.resize(or_refuse(::readlink(node(id).path.c_str(), target.data(), target.size())));
  ::fuse_reply_readlink(request, target.c_str());
}

void SharedFolder::describe_file_system(fuse_req_t request, fuse_ino_t id) {
  struct statvfs status{};
  or_refuse(::statvfs(node(id).path.c_str(), &status));
  ::fuse_reply_statfs(request, &status);
}

void SharedFolder::open(fuse_req_t request, fuse_ino_t id, fuse_file_info* file) {
  if ((file->flags & O_ACCMODE) != O_RDONLY) throw Refusal{EROFS};
  const Node& known = node(id);
  if (!S_ISREG(known.status.st_mode) && !S_ISDIR(known.status.st_mode)) throw Refusal{EACCES};
  Fd opened(or_refuse(::open(known.path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)));
  struct stat status{};
  or_refuse(::fstat(opened.get(), &status));
  // This makes the kernel look the name up again.
  if (!same_file(known.status, status)) throw Refusal{ESTALE};
  handles_.emplace(++last_id_, std::move(opened));
  file->fh = last_id_;
  file->keep_cache = 1;
  file->noflush = 1;
  ::fuse_reply_open(request, file);
}

void SharedFolder::read(fuse_req_t request, fuse_ino_t /*id*/, size_t size, off_t offset, fuse_file_info* file) {
  std::string bytes = reply_buffer(size);
  ::fuse_reply_buf(request, bytes.data(), or_refuse(::pread(handle(file->fh), bytes.data(), size, offset)));
}

void SharedFolder::list(fuse_req_t request, fuse_ino_t /*id*/, size_t size, off_t offset, fuse_file_info* file) {
  const int folder = handle(file->fh);
  struct stat status{};
  or_refuse(::fstat(folder, &status));
  or_refuse(::lseek(folder, offset, SEEK_SET));
  std::string native = reply_buffer(size), entries = reply_buffer(size);
  native.resize(or_refuse(::getdents64(folder, native.data(), size)));

  size_t used = 0;
  for (size_t at = 0; at < native.size();) {
    dirent64 entry{};
    std::memcpy(&entry, &native[at], offsetof(dirent64, d_name));
    status.st_ino = entry.d_ino;
    status.st_mode = DTTOIF(entry.d_type);
    const struct stat shown = as_shown(status);
    const char* name = &native[at + offsetof(dirent64, d_name)];
    const size_t length = ::fuse_add_direntry(request, &entries[used], size - used, name, &shown, entry.d_off);
    if (length > size - used) break;
    used += length;
    at += entry.d_reclen;
  }
  ::fuse_reply_buf(request, entries.data(), used);
}

void SharedFolder::release(fuse_req_t request, fuse_ino_t /*id*/, fuse_file_info* file) {
  handles_.erase(file->fh);
  ::fuse_reply_err(request, 0);
}

}  // namespace forkd::emulated
