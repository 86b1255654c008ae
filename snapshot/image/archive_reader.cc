#include "snapshot/image/archive_reader.h"

#include <archive.h>
#include <archive_entry.h>
#include <sys/stat.h>

#include <exception>
#include <map>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/file.h"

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
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  archive* get() const { return archive_.get(); }

  // A warning comes with each name that is not ASCII, whose bytes are then passed on as they are.
  void require(int result) const {
    if (stream_failure_) std::rethrow_exception(stream_failure_);
    if (result == ARCHIVE_OK || result == ARCHIVE_WARN) return;
    const std::string cause = text_or_empty(archive_error_string(get()));
    fail(ErrorCode::invalid_argument, "cannot read ", name_, ": ", cause.empty() ? "it is damaged" : cause);
  }

  // The filters are named one by one because some of the others would start outside programs.
  void allow_compression() const {
    require(archive_read_support_filter_gzip(get()));
    require(archive_read_support_filter_bzip2(get()));
    require(archive_read_support_filter_xz(get()));
    require(archive_read_support_filter_zstd(get()));
  }

  void open(ByteStream stream) {
    stream_ = std::move(stream);
    require(archive_read_open2(get(), this, nullptr, on_read, stream_.skip ? on_skip : nullptr, nullptr));
  }

  void visit_tar_entries(const EntryVisitor& visit) const {
    while (archive_entry* header = next_header()) {
      Entry entry = entry_of(header);
      if (archive_filter_code(get(), 0) == ARCHIVE_FILTER_NONE && !entry.has_holes) {
        entry.archive_offset = static_cast<uint64_t>(archive_filter_bytes(get(), 0));
      }
      visit(entry);
    }
  }

  archive_entry* next_header() const {
    archive_entry* header = nullptr;
    const int result = archive_read_next_header(get(), &header);
    require(result == ARCHIVE_EOF ? ARCHIVE_OK : result);
    return result == ARCHIVE_EOF ? nullptr : header;
  }

  std::optional<Piece> next_piece() const {
    const void* data = nullptr;
    size_t size = 0;
    la_int64_t offset = 0;
    const int result = archive_read_data_block(get(), &data, &size, &offset);
    require(result == ARCHIVE_EOF ? ARCHIVE_OK : result);
    if (result == ARCHIVE_EOF) return std::nullopt;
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
        .has_holes = archive_entry_sparse_count(header) > 0,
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
  // An exception must not unwind through libarchive. It is kept for require().
  template <typename Call>
  la_int64_t guarded(Call call) {
    try {
      return static_cast<la_int64_t>(call());
    } catch (...) {
      stream_failure_ = std::current_exception();
      return ARCHIVE_FATAL;
    }
  }

  static la_ssize_t on_read(archive*, void* context, const void** data) {
    auto& self = *static_cast<Reader*>(context);
    return self.guarded([&] {
      const std::string_view bytes = self.stream_.next();
      *data = bytes.data();
      return bytes.size();
    });
  }

  static la_int64_t on_skip(archive*, void* context, la_int64_t bytes) {
    auto& self = *static_cast<Reader*>(context);
    return self.guarded([&] { return self.stream_.skip(static_cast<uint64_t>(bytes)); });
  }

  // Cutting a large number short could hand the file to root.
  uint32_t owner_id(la_int64_t id) const {
    if (!std::in_range<uint32_t>(id)) fail(ErrorCode::invalid_argument, name_, " has the impossible owner ", id);
    return static_cast<uint32_t>(id);
  }

  ByteStream stream_;
  std::exception_ptr stream_failure_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;
  std::string name_;
};

}  // namespace

void read_tarball(const ByteStream& stream, const std::string& name, const EntryVisitor& visit) {
  Reader reader(archive_read_new(), cat(name, " as a tar archive"));
  reader.require(archive_read_support_format_tar(reader.get()));
  reader.allow_compression();
  reader.open(stream);
  reader.visit_tar_entries(visit);
}

void read_plain_tarball(const ByteStream& stream, const std::string& name, const EntryVisitor& visit) {
  Reader reader(archive_read_new(), cat(name, " as a tar archive"));
  reader.require(archive_read_support_format_tar(reader.get()));
  reader.require(archive_read_support_format_empty(reader.get()));
  reader.open(stream);
  reader.visit_tar_entries(visit);
}

ByteStream decompressed(ByteStream stream, const std::string& name) {
  const auto reader = std::make_shared<Reader>(archive_read_new(), name);
  reader->require(archive_read_support_format_raw(reader->get()));
  reader->require(archive_read_support_format_empty(reader->get()));
  reader->allow_compression();
  reader->open(std::move(stream));
  const bool empty = reader->next_header() == nullptr;
  return {
      .next = [reader, empty] { return empty ? std::string_view() : reader->next_piece().value_or(Piece{}).bytes; }};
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

std::string read_decompressed(const std::string& path) {
  const std::string packed = read_file(path);
  const ByteStream stream =
      decompressed({.next = [rest = std::string_view(packed)]() mutable { return std::exchange(rest, {}); }}, path);
  std::string contents;
  for (std::string_view bytes = stream.next(); !bytes.empty(); bytes = stream.next()) contents += bytes;
  return contents;
}

}  // namespace forkd::image
