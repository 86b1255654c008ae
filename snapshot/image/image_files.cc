#include "snapshot/image/image_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/temp_folder.h"
#include "base/units.h"
#include "snapshot/image/digest.h"

namespace forkd::image {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t blob_read_bytes = 256 * kib;
// Far more than an image has. It bounds the memory that their names take.
constexpr size_t max_image_files = 20'000;
constexpr size_t max_files_before_image = 16;
constexpr int max_links_to_blob = 8;
constexpr size_t sha256_digits = 64;

// "./blobs//sha256/" gives "blobs/sha256". No ".." remains.
std::string normal_name(const std::string& path) {
  std::string name = fs::path("/" + path).lexically_normal().relative_path();
  if (name.ends_with('/')) name.pop_back();
  return name;
}

// An OCI layout has blobs/ALGORITHM/HEX. `docker save` and its imitators have HEX.json, HEX/layer.tar and the like.
bool is_named_by_hash(std::string_view name) {
  if (name.starts_with("blobs/sha256/") || name.starts_with("blobs/sha512/") || is_digest(name)) return true;
  return is_digest(cat("sha256:", name.substr(0, sha256_digits)));
}

bool is_image_metadata(std::string_view name) {
  return name == "oci-layout" || name == "index.json" || name == "manifest.json" || name == "repositories";
}

// A layout may have further files, such as a README or a lock (image-layout.md), and they may come first.
bool may_lie_beside_image(std::string_view name, const Entry& entry) {
  return S_ISREG(entry.attributes.mode) && !entry.has_holes && entry.size <= mib &&
         name.find('/') == std::string_view::npos;
}

bool is_regular(int fd) {
  struct stat status{};
  check(::fstat(fd, &status), "examine a file of the image");
  return S_ISREG(status.st_mode);
}

}  // namespace

ByteStream Blob::stream() const {
  return {.next = [rest = *this, buffer = std::string()]() mutable -> std::string_view {
    buffer.resize(std::min(rest.size, blob_read_bytes));
    read_at(rest.file->get(), std::as_writable_bytes(std::span(buffer)), rest.offset, "a file of the image");
    rest.offset += buffer.size();
    rest.size -= buffer.size();
    return buffer;
  }};
}

std::string Blob::digest(std::string_view like) const {
  Hasher hasher(like);
  const ByteStream all = stream();
  for (std::string_view bytes = all.next(); !bytes.empty(); bytes = all.next()) hasher.add(bytes);
  return std::move(hasher).finish();
}

bool is_image_folder(const std::string& folder) {
  const auto has = [&](const char* name) { return ::access(cat(folder, "/", name).c_str(), F_OK) == 0; };
  if (has("oci-layout")) return true;
  // A root file system may have a manifest.json of its own.
  const auto belongs_to_image = [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name == "repositories" || is_named_by_hash(name);
  };
  std::error_code unreadable;  // Reading it as a root file system reports that.
  return has("manifest.json") && std::ranges::any_of(fs::directory_iterator(folder, unreadable), belongs_to_image);
}

FindBlob blobs_in_folder(const std::string& folder) {
  return [folder](const std::string& name) -> std::optional<Blob> {
    const std::string path = cat(folder, "/", normal_name(name));
    if (::access(path.c_str(), F_OK) != 0 && errno != EACCES) return std::nullopt;
    // Opening a FIFO would wait for a writer.
    const auto file = std::make_shared<const Fd>(open_file(path, O_RDONLY | O_NONBLOCK));
    if (!is_regular(file->get())) return std::nullopt;
    return Blob{.file = file, .size = file_size(file->get())};
  };
}

ArchiveSorter::ArchiveSorter(std::shared_ptr<const Fd> archive, uint64_t max_copied_bytes, EntryVisitor add_to_root)
    : archive_(std::move(archive)),
      seekable_(is_regular(archive_->get())),
      max_copied_bytes_(max_copied_bytes),
      add_to_root_(std::move(add_to_root)) {}

void ArchiveSorter::add(Entry& entry) {
  if (kind_ == Kind::root) {
    add_to_root_(entry);
    return;
  }
  const std::string name = normal_name(entry.path);
  const bool is_folder = S_ISDIR(entry.attributes.mode);
  if (!is_folder && (name == "oci-layout" || is_named_by_hash(name))) kind_ = Kind::image;

  // containerd leaves an empty "ingest" in a layout.
  const bool fits_image = is_named_by_hash(name) || is_image_metadata(name) ||
                          (is_folder && (name.empty() || name.starts_with("blobs") || name == "ingest"));
  const bool may_wait =
      kind_ == Kind::unknown && held_.size() < max_files_before_image && may_lie_beside_image(name, entry);
  if (fits_image || may_wait) {
    keep(name, entry);
  } else if (kind_ == Kind::unknown) {
    settle_on_root();
    add_to_root_(entry);
  }
}

void ArchiveSorter::finish() {
  if (kind_ == Kind::unknown) settle_on_root();
}

std::optional<Blob> ArchiveSorter::find(std::string name) const {
  name = normal_name(name);
  // `docker save` stores a repeated layer as a link to the first.
  for (int links = 0; links < max_links_to_blob && links_.contains(name); ++links) name = links_.at(name);
  const auto found = blobs_.find(name);
  return found == blobs_.end() ? std::nullopt : std::optional(found->second);
}

void ArchiveSorter::keep(const std::string& name, const Entry& entry) {
  if (++kept_ > max_image_files || std::max({name.size(), entry.symlink.size(), entry.hard_link.size()}) > PATH_MAX) {
    fail(ErrorCode::invalid_argument, "an image's archive has at most ", max_image_files,
         " files, with names of at most ", PATH_MAX, " bytes");
  }
  if (!entry.hard_link.empty()) {
    links_[name] = normal_name(entry.hard_link);
  } else if (S_ISLNK(entry.attributes.mode)) {
    links_[name] = normal_name(fs::path(name).parent_path() / entry.symlink);
  } else if (S_ISREG(entry.attributes.mode)) {
    blobs_[name] = seekable_ && entry.archive_offset ? Blob{archive_, *entry.archive_offset, entry.size} : copy(entry);
  }
  if (kind_ != Kind::unknown) return;

  Entry& held = held_.emplace_back(entry);
  if (!entry.hard_link.empty() || !S_ISREG(entry.attributes.mode)) return;
  held.contents = [stream = blobs_.at(name).stream(), offset = uint64_t{0}]() mutable -> std::optional<Piece> {
    const std::string_view bytes = stream.next();
    if (bytes.empty()) return std::nullopt;
    return Piece{std::exchange(offset, offset + bytes.size()), bytes};
  };
}

Blob ArchiveSorter::copy(const Entry& entry) {
  if (entry.size > max_copied_bytes_ - copied_bytes_) {
    fail(ErrorCode::exhausted, "the archive expands to more than ", format_size(max_copied_bytes_),
         "; pass a larger --disk");
  }
  if (!copies_) copies_ = std::make_shared<const Fd>(open_unnamed_file(scratch_folder()));
  Blob blob{copies_, copied_bytes_, entry.size};
  copied_bytes_ += entry.size;
  const std::string what = cat("a copy of the archive in ", scratch_folder());
  while (const auto piece = entry.contents()) {
    if (piece->offset > entry.size || piece->bytes.size() > entry.size - piece->offset) {
      fail(ErrorCode::invalid_argument, printable(entry.path), " has data beyond its stated size");
    }
    write_at(copies_->get(), bytes_of(piece->bytes), blob.offset + piece->offset, what);
  }
  // The entry may end in a hole.
  check(::ftruncate(copies_->get(), static_cast<off_t>(copied_bytes_)), "size ", what);
  return blob;
}

void ArchiveSorter::settle_on_root() {
  kind_ = Kind::root;
  for (Entry& entry : std::exchange(held_, {})) add_to_root_(entry);
}

}  // namespace forkd::image
