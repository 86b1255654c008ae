#include "snapshot/image/archive_reader.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>
#include <map>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace forkd::image {
namespace {

std::string text_or_empty(const char* text) {
  return text == nullptr ? "" : text;
}

// Owns one of libarchive's readers.
class Reader {
 public:
  Reader(archive* created, std::string name) : archive_(created, archive_read_free), name_(std::move(name)) {
    if (!archive_) fail_errno(ENOMEM, cat("read ", name_));
  }

  archive* get() const { return archive_.get(); }

  // A warning comes with each name that is not ASCII, whose bytes are then passed on as they are.
  void require(int result) const {
    if (result == ARCHIVE_OK || result == ARCHIVE_WARN) return;
    const std::string cause = text_or_empty(archive_error_string(get()));
    fail(ErrorCode::invalid_argument, "cannot read ", name_, ": ", cause.empty() ? "it is damaged" : cause);
  }

  // The filters are named one by one because some of the others would start outside programs.
  void open_stream(int fd) const {
    require(archive_read_support_filter_gzip(get()));
    require(archive_read_support_filter_bzip2(get()));
    require(archive_read_support_filter_xz(get()));
    require(archive_read_support_filter_zstd(get()));
    require(archive_read_open_fd(get(), fd, 256 * kib));
  }

  archive_entry* next_header() const {
    archive_entry* header = nullptr;
    const int result = archive_read_next_header(get(), &header);
    if (result == ARCHIVE_EOF) return nullptr;
    require(result);
    return header;
  }

  std::optional<Piece> next_piece() const {
    const void* data = nullptr;
    size_t size = 0;
    la_int64_t offset = 0;
    const int result = archive_read_data_block(get(), &data, &size, &offset);
    if (result == ARCHIVE_EOF) return std::nullopt;
    require(result);
    return Piece{static_cast<uint64_t>(offset), {static_cast<const char*>(data), size}};
  }

  Entry entry_of(archive_entry* header) const {
    Entry entry{
        .path = text_or_empty(archive_entry_pathname(header)),
        .attributes = {.mode = archive_entry_mode(header),
                       .uid = owner_id(archive_entry_uid(header)),
                       .gid = owner_id(archive_entry_gid(header)),
                       .modified = {archive_entry_mtime(header), archive_entry_mtime_nsec(header)}},
        .hard_link = text_or_empty(archive_entry_hardlink(header)),
        .symlink = text_or_empty(archive_entry_symlink(header)),
        .device_major = static_cast<uint32_t>(archive_entry_rdevmajor(header)),
        .device_minor = static_cast<uint32_t>(archive_entry_rdevminor(header)),
        .size = static_cast<uint64_t>(archive_entry_size(header)),
        .contents = [this] { return next_piece(); },
    };
    const char* name = nullptr;
    const void* value = nullptr;
    size_t size = 0;
    archive_entry_xattr_reset(header);
    while (archive_entry_xattr_next(header, &name, &value, &size) == ARCHIVE_OK) {
      entry.attributes.extended[name] = std::string_view(static_cast<const char*>(value), size);
    }
    return entry;
  }

 private:
  // Cutting a large number short could hand the file to root.
  uint32_t owner_id(la_int64_t id) const {
    if (!std::in_range<uint32_t>(id)) fail(ErrorCode::invalid_argument, name_, " has the impossible owner ", id);
    return static_cast<uint32_t>(id);
  }

  std::unique_ptr<archive, int (*)(archive*)> archive_;
  std::string name_;
};

}  // namespace

void read_tarball(int fd, const std::string& name, const EntryVisitor& visit) {
  const Reader reader(archive_read_new(), cat(name, " as a tar archive"));
  reader.require(archive_read_support_format_tar(reader.get()));
  reader.open_stream(fd);
  while (archive_entry* header = reader.next_header()) {
    Entry entry = reader.entry_of(header);
    visit(entry);
  }
}

void read_folder(const std::string& path, const EntryVisitor& visit) {
  // The trailing dot follows `path` itself if it is a symbolic link.
  const std::string top = path + "/.";
  const Reader reader(archive_read_disk_new(), path);
  reader.require(archive_read_disk_set_symlink_physical(reader.get()));
  reader.require(
      archive_read_disk_set_behavior(reader.get(), ARCHIVE_READDISK_NO_TRAVERSE_MOUNTS | ARCHIVE_READDISK_NO_FFLAGS));
  reader.require(archive_read_disk_open(reader.get(), top.c_str()));

  std::map<std::pair<dev_t, la_int64_t>, std::string> first_names;
  while (archive_entry* header = reader.next_header()) {
    Entry entry = reader.entry_of(header);
    entry.path.replace(0, top.size(), ".");
    if (S_ISDIR(entry.attributes.mode)) {
      reader.require(archive_read_disk_descend(reader.get()));
    } else if (archive_entry_nlink(header) > 1) {
      const auto [first, added] =
          first_names.try_emplace({archive_entry_dev(header), archive_entry_ino64(header)}, entry.path);
      if (!added) entry.hard_link = first->second;
    }
    visit(entry);
  }
}

void read_tree(const std::string& path, const EntryVisitor& visit) {
  const Fd source = open_file(path, O_RDONLY);
  if (std::filesystem::is_directory(path)) {
    read_folder(path, visit);
  } else {
    read_tarball(source.get(), path, visit);
  }
}

std::string read_decompressed(const std::string& path) {
  const Fd file = open_file(path, O_RDONLY);
  const Reader reader(archive_read_new(), path);
  reader.require(archive_read_support_format_raw(reader.get()));
  reader.open_stream(file.get());
  std::string contents;
  if (reader.next_header() == nullptr) return contents;
  while (const auto piece = reader.next_piece()) contents += piece->bytes;
  return contents;
}

}  // namespace forkd::image
