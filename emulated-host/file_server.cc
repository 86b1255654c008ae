#include "emulated-host/file_server.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "emulated-host/job.h"

namespace forkd::emulated {
namespace {

// How long the emulated host trusts a name or attribute. Asking again costs it about a millisecond.
constexpr uint64_t cache_seconds = 10;

// A failure that goes back to the emulated host as an errno.
struct Refusal {
  int number;
};

template <typename Result>
Result or_refuse(Result result) {
  if (result < 0) throw Refusal{errno};
  return result;
}

// Removes a structure from the front of `bytes`.
template <typename T>
T take(std::string_view& bytes) {
  T value{};
  if (bytes.size() < sizeof value) fail(ErrorCode::damaged, "a file request is cut short");
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

template <typename T>
std::string serialised(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

bool same_file(const struct stat& one, const struct stat& other) {
  return one.st_dev == other.st_dev && one.st_ino == other.st_ino && ((one.st_mode ^ other.st_mode) & S_IFMT) == 0;
}

// The emulated host mounts its own over these, and ours would show it this process's memory.
bool is_hidden(const std::string& folder) {
  return folder == "/proc" || folder == "/sys" || folder == "/dev";
}

// Several file systems appear as one, and programs take equal inode numbers to mean one file.
uint64_t merged_inode(uint64_t device, uint64_t inode) {
  constexpr int device_shift = 44;
  return inode ^ (device << device_shift);
}

fuse_attr attributes_of(const struct stat& status) {
  return {.ino = merged_inode(status.st_dev, status.st_ino),
          .size = static_cast<uint64_t>(status.st_size),
          .blocks = static_cast<uint64_t>(status.st_blocks),
          .atime = static_cast<uint64_t>(status.st_atim.tv_sec),
          .mtime = static_cast<uint64_t>(status.st_mtim.tv_sec),
          .ctime = static_cast<uint64_t>(status.st_ctim.tv_sec),
          .atimensec = static_cast<uint32_t>(status.st_atim.tv_nsec),
          .mtimensec = static_cast<uint32_t>(status.st_mtim.tv_nsec),
          .ctimensec = static_cast<uint32_t>(status.st_ctim.tv_nsec),
          .mode = status.st_mode,
          .nlink = static_cast<uint32_t>(status.st_nlink),
          .uid = status.st_uid,
          .gid = status.st_gid};
}

std::string negotiate(std::string_view body) {
  take<uint64_t>(body);  // The kernel's version. It adapts to ours.
  return serialised(fuse_init_out{.major = FUSE_KERNEL_VERSION,
                                  .minor = FUSE_KERNEL_MINOR_VERSION,
                                  .max_readahead = take<uint32_t>(body),
                                  .flags = FUSE_AUTO_INVAL_DATA | FUSE_CACHE_SYMLINKS,
                                  .max_write = page_bytes});
}

std::string reply_buffer(const fuse_read_in& request) {
  if (request.size > max_fuse_message_bytes - sizeof(fuse_out_header)) throw Refusal{EINVAL};
  return std::string(request.size, '\0');
}

std::string read_contents(int file, const fuse_read_in& request) {
  std::string bytes = reply_buffer(request);
  bytes.resize(or_refuse(::pread(file, bytes.data(), bytes.size(), static_cast<off_t>(request.offset))));
  return bytes;
}

std::string read_entries(int folder, const fuse_read_in& request) {
  struct stat status{};
  or_refuse(::fstat(folder, &status));
  or_refuse(::lseek(folder, static_cast<off_t>(request.offset), SEEK_SET));
  std::string native = reply_buffer(request);
  native.resize(or_refuse(::getdents64(folder, native.data(), native.size())));

  std::string entries;
  for (size_t at = 0; at < native.size();) {
    dirent64 entry{};
    std::memcpy(&entry, &native[at], offsetof(dirent64, d_name));
    const std::string_view name = &native[at + offsetof(dirent64, d_name)];
    const size_t end = entries.size() + FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET + name.size());
    if (end > request.size) break;
    entries += serialised(fuse_dirent{.ino = merged_inode(status.st_dev, entry.d_ino),
                                      .off = static_cast<uint64_t>(entry.d_off),
                                      .namelen = static_cast<uint32_t>(name.size()),
                                      .type = entry.d_type});
    entries.append(name).resize(end);
    at += entry.d_reclen;
  }
  return entries;
}

std::string read_link(const std::string& path) {
  std::string target(PATH_MAX, '\0');
  target.resize(or_refuse(::readlink(path.c_str(), target.data(), target.size())));
  return target;
}

std::string describe_file_system(const std::string& path) {
  struct statfs status{};
  or_refuse(::statfs(path.c_str(), &status));
  return serialised(fuse_statfs_out{{.blocks = status.f_blocks,
                                     .bfree = status.f_bfree,
                                     .bavail = status.f_bavail,
                                     .bsize = static_cast<uint32_t>(status.f_bsize),
                                     .namelen = NAME_MAX,
                                     .frsize = static_cast<uint32_t>(status.f_frsize)}});
}

}  // namespace

FileServer::FileServer(const std::string& root) : last_id_(FUSE_ROOT_ID) {
  Node& top = nodes_[FUSE_ROOT_ID];
  top.path = root;
  check(::stat(root.c_str(), &top.status), "share ", root);
}

void FileServer::serve(int stream) {
  std::vector<std::byte> buffer(max_fuse_message_bytes);
  const auto header = std::span(buffer).first(sizeof(fuse_in_header));
  while (read_fully(stream, header, "a file request") == header.size()) {
    std::string_view start = text_of(header);
    const uint32_t length = take<fuse_in_header>(start).len;
    if (length < header.size() || length > buffer.size()) fail(ErrorCode::damaged, "a file request has a bad length");
    const auto request = std::span(buffer).first(length);
    if (read_fully(stream, request.subspan(header.size()), "a file request") < length - header.size()) return;
    write_all(stream, bytes_of(answer(text_of(request))), "a file reply");
  }
}

std::string FileServer::answer(std::string_view request) {
  const auto header = take<fuse_in_header>(request);
  const bool one_way =
      header.opcode == FUSE_FORGET || header.opcode == FUSE_BATCH_FORGET || header.opcode == FUSE_INTERRUPT;
  fuse_out_header reply{.unique = one_way ? 0 : header.unique};
  std::string body;
  try {
    body = dispatch(header.opcode, header.nodeid, request);
  } catch (const Refusal& refusal) {
    reply.error = -refusal.number;
  }
  reply.len = static_cast<uint32_t>(sizeof reply + body.size());
  return serialised(reply) + body;
}

std::string FileServer::dispatch(uint32_t opcode, uint64_t node_id, std::string_view body) {
  switch (opcode) {
    case FUSE_INIT:
      return negotiate(body);
    case FUSE_LOOKUP:
      return look_up(node_id, body.substr(0, body.find('\0')));
    case FUSE_FORGET:
      forget(node_id, take<fuse_forget_in>(body).nlookup);
      return {};
    case FUSE_BATCH_FORGET:
      for (uint32_t left = take<fuse_batch_forget_in>(body).count; left > 0; --left) {
        const auto one = take<fuse_forget_one>(body);
        forget(one.nodeid, one.nlookup);
      }
      return {};
    case FUSE_GETATTR:
      return attributes(node_id);
    case FUSE_READLINK:
      return read_link(node(node_id).path);
    case FUSE_STATFS:
      return describe_file_system(node(node_id).path);
    case FUSE_OPEN:
    case FUSE_OPENDIR:
      if ((take<fuse_open_in>(body).flags & O_ACCMODE) != O_RDONLY) throw Refusal{EROFS};
      return open(node_id);
    case FUSE_READ:
    case FUSE_READDIR: {
      const auto request = take<fuse_read_in>(body);
      return (opcode == FUSE_READ ? read_contents : read_entries)(handle(request.fh), request);
    }
    case FUSE_RELEASE:
    case FUSE_RELEASEDIR:
      handles_.erase(take<fuse_release_in>(body).fh);
      return {};
    default:
      throw Refusal{ENOSYS};
  }
}

FileServer::Node& FileServer::node(uint64_t id) {
  const auto found = nodes_.find(id);
  if (found == nodes_.end()) throw Refusal{ESTALE};
  return found->second;
}

int FileServer::handle(uint64_t number) const {
  const auto found = handles_.find(number);
  if (found == handles_.end()) throw Refusal{EBADF};
  return found->second.get();
}

std::string FileServer::look_up(uint64_t parent_id, std::string_view name) {
  const Node& parent = node(parent_id);
  if (!S_ISDIR(parent.status.st_mode)) throw Refusal{ENOTDIR};
  if (name.empty() || name == "." || name == ".." || name.find('/') != std::string_view::npos) throw Refusal{EINVAL};
  if (is_hidden(parent.path)) throw Refusal{ENOENT};
  const std::string path = cat(parent.path, parent.path.ends_with('/') ? "" : "/", name);

  // With no node, this says that the name does not exist, in a way that the kernel may remember.
  fuse_entry_out entry{.entry_valid = cache_seconds, .attr_valid = cache_seconds};
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) {
    if (errno != ENOENT) throw Refusal{errno};
    return serialised(entry);
  }

  // A replaced file is a new node, so that a rebuild cannot change the pages of a program that is running.
  uint64_t& id = ids_by_path_[path];
  if (id == 0 || !same_file(node(id).status, status)) id = ++last_id_;
  Node& child = nodes_[id];
  child = {path, status, child.lookups + 1};
  entry.nodeid = id;
  entry.attr = attributes_of(status);
  return serialised(entry);
}

void FileServer::forget(uint64_t id, uint64_t lookups) {
  const auto found = nodes_.find(id);
  if (found == nodes_.end() || id == FUSE_ROOT_ID) return;
  Node& forgotten = found->second;
  forgotten.lookups -= std::min(lookups, forgotten.lookups);
  if (forgotten.lookups > 0) return;
  const auto named = ids_by_path_.find(forgotten.path);
  if (named != ids_by_path_.end() && named->second == id) ids_by_path_.erase(named);
  nodes_.erase(found);
}

std::string FileServer::attributes(uint64_t id) {
  Node& file = node(id);
  // A file that has lost its name may still be open, and keeps the attributes that it last had.
  struct stat status{};
  if (::lstat(file.path.c_str(), &status) == 0 && same_file(file.status, status)) file.status = status;
  return serialised(fuse_attr_out{.attr_valid = cache_seconds, .attr = attributes_of(file.status)});
}

std::string FileServer::open(uint64_t id) {
  const Node& file = node(id);
  if (!S_ISREG(file.status.st_mode) && !S_ISDIR(file.status.st_mode)) throw Refusal{EACCES};
  Fd opened(or_refuse(::open(file.path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)));
  struct stat status{};
  or_refuse(::fstat(opened.get(), &status));
  // This makes the kernel look the name up again.
  if (!same_file(file.status, status)) throw Refusal{ESTALE};
  handles_.emplace(++last_id_, std::move(opened));
  return serialised(fuse_open_out{.fh = last_id_, .open_flags = FOPEN_KEEP_CACHE | FOPEN_NOFLUSH});
}

}  // namespace forkd::emulated
