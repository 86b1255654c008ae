#include "snapshot/transfer/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <unistd.h>

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "base/error.h"
#include "base/fd.h"
#include "snapshot/image/digest.h"
#include "snapshot/image/json_fields.h"
#include "snapshot/transfer/bundle.h"

namespace forkd::transfer {
namespace {

constexpr std::string_view name_annotation = "org.opencontainers.image.ref.name";
constexpr size_t archive_buffer_bytes = 256 * kib;

std::string path_of_blob(const std::string& digest) {
  return "blobs/sha256/" + digest.substr(digest.find(':') + 1);
}

std::string complaint_of(archive* failed) {
  const char* text = archive_error_string(failed);
  return text == nullptr ? "it is damaged" : text;
}

la_ssize_t write_to_descriptor(archive* writer, void* descriptor, const void* bytes, size_t count) {
  const ssize_t written =
      retry_interrupted([&] { return ::write(*static_cast<const int*>(descriptor), bytes, count); });
  if (written < 0) archive_set_error(writer, errno, "cannot write");
  return written;
}

}  // namespace

ArchiveWriter::ArchiveWriter(int fd, std::string what, std::string_view manifest, const std::string& name)
    : fd_(fd), what_(std::move(what)), archive_(archive_write_new(), [this](archive* writer) { abandon(writer); }) {
  if (!archive_) fail_errno(ENOMEM, cat("write ", what_));
  require(archive_write_set_format_pax_restricted(archive_.get()) == ARCHIVE_OK);
  require(archive_write_set_bytes_per_block(archive_.get(), archive_buffer_bytes) == ARCHIVE_OK);
  require(archive_write_set_bytes_in_last_block(archive_.get(), 1) == ARCHIVE_OK);
  require(archive_write_open(archive_.get(), &fd_, nullptr, write_to_descriptor, nullptr) == ARCHIVE_OK);

  const std::string digest = image::digest_of(manifest);
  boost::json::object entry{{"mediaType", manifest_type}, {"digest", digest}, {"size", manifest.size()}};
  if (!name.empty()) entry["annotations"].emplace_object()[name_annotation] = name;
  boost::json::object index{{"schemaVersion", 2}, {"mediaType", index_type}};
  index["manifests"].emplace_array().emplace_back(std::move(entry));
  add_file("oci-layout", R"({"imageLayoutVersion":"1.0.0"})");
  add_file("index.json", boost::json::serialize(index));
  add_file(path_of_blob(digest), manifest);
}

// Freeing the archive pads an unfinished file with zeros and ends it as if it were whole, so those writes must fail.
// archive_write_fail() would prevent them too, but leaks the buffer.
void ArchiveWriter::abandon(archive* writer) {
  fd_ = -1;
  archive_write_free(writer);
}

void ArchiveWriter::require(bool succeeded) const {
  if (succeeded) return;
  if (const int number = archive_errno(archive_.get()); number > 0) fail_errno(number, cat("write ", what_));
  fail(ErrorCode::internal, "cannot write ", what_, ": ", complaint_of(archive_.get()));
}

void ArchiveWriter::begin_file(const std::string& path, uint64_t bytes) {
  const std::unique_ptr<archive_entry, void (*)(archive_entry*)> header(archive_entry_new(), archive_entry_free);
  if (!header) fail_errno(ENOMEM, cat("write ", what_));
  archive_entry_set_pathname(header.get(), path.c_str());
  archive_entry_set_mode(header.get(), AE_IFREG | 0644);
  archive_entry_set_size(header.get(), static_cast<la_int64_t>(bytes));
  require(archive_write_header(archive_.get(), header.get()) == ARCHIVE_OK);
}

void ArchiveWriter::write(std::string_view bytes) {
  require(std::cmp_equal(archive_write_data(archive_.get(), bytes.data(), bytes.size()), bytes.size()));
}

void ArchiveWriter::add_file(const std::string& path, std::string_view contents) {
  begin_file(path, contents.size());
  write(contents);
}

void ArchiveWriter::add(const Descriptor& blob, const BlobReader& read) {
  begin_file(path_of_blob(blob.digest), blob.bytes);
  image::Hasher hasher;
  for (uint64_t offset = 0; offset < blob.bytes;) {
    const std::string piece = read(offset);
    hasher.add(piece);
    write(piece);
    offset += piece.size();
  }
  if (std::move(hasher).finish() != blob.digest) {
    fail(ErrorCode::damaged, "the ", label_of(blob),
         " has changed on the daemon's disk; run `forkctl snapshot verify`");
  }
}

void ArchiveWriter::finish() {
  require(archive_write_close(archive_.get()) == ARCHIVE_OK);
}

ArchiveReader::ArchiveReader(int fd, std::string what)
    : fd_(fd), start_(::lseek(fd, 0, SEEK_CUR)), what_(std::move(what)), archive_(nullptr, archive_read_free) {
  open();
  const std::optional<uint64_t> index_bytes = skip_to("index.json");
  if (!index_bytes || *index_bytes > max_manifest_bytes) {
    fail(ErrorCode::invalid_argument, what_, " is not a file that `forkctl snapshot export` wrote");
  }
  std::string text;
  read_current([&](std::string_view bytes) { text += bytes; });
  const Json index = parse_or_null(text);
  const auto entries = list_member(index, "manifests");
  if (entries.size() != 1) {
    fail(ErrorCode::invalid_argument, what_, " lists ", entries.size(), " manifests, where an export has one");
  }
  const std::string digest = text_member(entries[0], "digest");
  const int64_t* size = member(entries[0], "size").if_int64();
  if (!is_sha256(digest) || size == nullptr || *size <= 0 || std::cmp_greater(*size, max_manifest_bytes)) {
    fail(ErrorCode::damaged, "the index.json of ", what_, " lists no valid manifest");
  }
  name_ = text_member(member(entries[0], "annotations"), name_annotation);
  manifest_ = fetch_whole({std::string(manifest_type), digest, static_cast<uint64_t>(*size)});
}

void ArchiveReader::open() {
  archive_.reset(archive_read_new());
  if (!archive_) fail_errno(ENOMEM, cat("read ", what_));
  for (const auto support : {archive_read_support_format_tar, archive_read_support_filter_gzip,
                             archive_read_support_filter_xz, archive_read_support_filter_zstd}) {
    if (support(archive_.get()) != ARCHIVE_OK) fail_reading();
  }
  if (archive_read_open_fd(archive_.get(), fd_, archive_buffer_bytes) != ARCHIVE_OK) {
    fail(ErrorCode::invalid_argument, what_,
         " is not a file that `forkctl snapshot export` wrote: ", complaint_of(archive_.get()));
  }
}

void ArchiveReader::fail_reading() const {
  fail(ErrorCode::damaged, what_, " is cut short or damaged: ", complaint_of(archive_.get()));
}

std::optional<uint64_t> ArchiveReader::skip_to(const std::string& path) {
  for (;;) {
    archive_entry* header = nullptr;
    const int result = archive_read_next_header(archive_.get(), &header);
    if (result == ARCHIVE_EOF) return std::nullopt;
    if (result != ARCHIVE_OK && result != ARCHIVE_WARN) fail_reading();
    const char* found = archive_entry_pathname(header);
    const auto is_at = [&](const std::string& place) {
      return found != nullptr && (found == place || found == "./" + place);
    };
    if (is_at(path)) return archive_entry_size(header);
    const auto passing =
        std::ranges::find_if(unchecked_, [&](const auto& blob) { return is_at(path_of_blob(blob.digest)); });
    if (passing != unchecked_.end()) check_blob(Descriptor(*passing), archive_entry_size(header));
  }
}

uint64_t ArchiveReader::find(const std::string& path) {
  if (const auto bytes = skip_to(path)) return *bytes;
  if (start_ < 0) {
    fail(ErrorCode::damaged, what_, " is cut short, or has ", path,
         " out of order; if another tool has repacked it, import it from a file");
  }
  check(::lseek(fd_, start_, SEEK_SET), "rewind ", what_);
  open();
  if (const auto bytes = skip_to(path)) return *bytes;
  fail(ErrorCode::damaged, what_, " is cut short or damaged: it lacks ", path);
}

void ArchiveReader::read_current(const Sink& sink) {
  std::string buffer(archive_buffer_bytes, '\0');
  for (;;) {
    const la_ssize_t count = archive_read_data(archive_.get(), buffer.data(), buffer.size());
    if (count < 0) fail_reading();
    if (count == 0) return;
    sink(std::string_view(buffer).substr(0, count));
  }
}

void ArchiveReader::fetch(const Descriptor& blob, const Sink& sink) {
  read_blob(blob, find(path_of_blob(blob.digest)), sink);
}

void ArchiveReader::check_rest() {
  while (!unchecked_.empty()) {
    const Descriptor blob = unchecked_.front();
    check_blob(blob, find(path_of_blob(blob.digest)));
  }
}

void ArchiveReader::check_blob(const Descriptor& blob, uint64_t found_bytes) {
  image::Hasher hasher;
  read_blob(blob, found_bytes, [&](std::string_view bytes) { hasher.add(bytes); });
  require_unchanged(cat("the ", label_of(blob), " in ", what_), std::move(hasher).finish(), blob.digest);
}

void ArchiveReader::read_blob(const Descriptor& blob, uint64_t found_bytes, const Sink& sink) {
  std::erase_if(unchecked_, [&](const Descriptor& each) { return each.digest == blob.digest; });
  const auto fail_size = [&] {
    fail(ErrorCode::damaged, "the ", label_of(blob), " in ", what_, " does not have its ", blob.bytes, " bytes");
  };
  if (found_bytes != blob.bytes) fail_size();
  uint64_t left = blob.bytes;
  read_current([&](std::string_view bytes) {
    if (bytes.size() > left) fail_size();
    left -= bytes.size();
    sink(bytes);
  });
  if (left != 0) fail_size();
}

void ArchiveReader::drain() const {
  if (start_ >= 0) return;
  std::vector<std::byte> buffer(archive_buffer_bytes);
  while (read_fully(fd_, buffer, what_) == buffer.size()) {
  }
}

}  // namespace forkd::transfer
