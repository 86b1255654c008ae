#include "forkd/volumes/volume_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "proto/wire_limits.h"
#include "snapshot/format/checked_file.h"

namespace forkd::volumes {
namespace {

constexpr snapshot::FileType volume_type{"FORKDVOL", 1};

struct Extent {
  off_t start = 0;
  off_t end = 0;
};

// Empty if only a hole follows.
Extent next_extent(int file, off_t from) {
  const off_t start = ::lseek(file, from, SEEK_DATA);
  if (start < 0 && errno == ENXIO) return {};
  check(start, "find a volume's data");
  return {start, check(::lseek(file, start, SEEK_HOLE), "find a volume's holes")};
}

}  // namespace

Fd make_volume_file(const std::string& folder, const proto::VolumeHeader& header) {
  Fd file = open_unnamed_file(folder);
  check(::ftruncate(file.get(), static_cast<off_t>(blocks_offset + header.size_bytes())), "size a volume");
  write_at(file.get(), bytes_of(snapshot::wrap_checked(volume_type, header.SerializeAsString())), 0, "a volume");
  return file;
}

void format_volume_file(int file, uint64_t size_bytes) {
  // A reader may have to replay the journal into its memory, so that stays small.
  const char* journal = size_bytes < gib ? "size=4" : "size=32";
  // An ordinary user's PATH lacks /sbin.
  Child formatter({"/sbin/mke2fs", "-q", "-F", "-t", "ext4", "-T", "default", "-b", cat(page_bytes), "-m", "0", "-J",
                   journal, "-O", "^resize_inode,sparse_super2", "-E",
                   cat("nodiscard,assume_storage_prezeroed=1,root_owner=0:0,offset=", blocks_offset), "/proc/self/fd/3",
                   cat(size_bytes / page_bytes)},
                  {.descriptors = {{file, 3}}});
  if (formatter.wait() != 0) fail(ErrorCode::internal, "mke2fs could not format the volume; see the daemon's log");
}

Fd copy_volume_file(const std::string& path, const std::string& folder) {
  const Fd source = open_file(path, O_RDONLY);
  Fd copy = open_unnamed_file(folder);
  check(::ftruncate(copy.get(), static_cast<off_t>(file_size(source.get()))), "size the copy of a volume");
  for (Extent extent = next_extent(source.get(), 0); extent.end > 0; extent = next_extent(source.get(), extent.start)) {
    off_t target = extent.start;
    check(::copy_file_range(source.get(), &extent.start, copy.get(), &target, extent.end - extent.start, 0),
          "copy a volume");
  }
  return copy;
}

void name_volume_file(int file, const std::string& path) {
  check(::linkat(AT_FDCWD, cat("/proc/self/fd/", file).c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW), "create ",
        path);
}

proto::VolumeHeader read_volume_header(const std::string& path) {
  constexpr size_t length_offset = 16, envelope_bytes = 32;
  const Fd file = open_file(path, O_RDONLY);
  std::array<std::byte, blocks_offset> page{};
  read_at(file.get(), page, 0, path);
  uint64_t length = 0;
  std::memcpy(&length, &page[length_offset], sizeof length);
  const auto contents = snapshot::unwrap_checked(text_of(page).substr(0, envelope_bytes + length), volume_type, path);
  proto::VolumeHeader header;
  if (!header.ParseFromString(contents.payload) || blocks_offset + header.size_bytes() != file_size(file.get())) {
    fail(ErrorCode::damaged, path, " does not have the size that its header gives");
  }
  return header;
}

proto::VolumeData read_volume_data(int file, uint64_t offset, uint64_t size_bytes) {
  const Extent extent = next_extent(file, static_cast<off_t>(blocks_offset + offset));
  const uint64_t start = extent.start, end = std::min<uint64_t>(extent.end, blocks_offset + size_bytes);
  proto::VolumeData data;
  if (start >= end) return data;
  data.set_offset(start - blocks_offset);
  data.mutable_bytes()->resize(std::min(end - start, max_volume_data_bytes));
  read_at(file, std::as_writable_bytes(std::span(*data.mutable_bytes())), start, "a volume");
  return data;
}

}  // namespace forkd::volumes
