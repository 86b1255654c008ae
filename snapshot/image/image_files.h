#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "snapshot/image/archive_reader.h"

// Finds the files that a container image is stored as, in a folder or in a tar archive.
namespace forkd::image {

// Part of an open file. It stays readable after the file is removed.
struct Blob {
  std::shared_ptr<const Fd> file;
  uint64_t offset = 0;
  uint64_t size = 0;

  ByteStream stream() const;
  // Reads all of it, and uses the algorithm of the digest `like`.
  std::string digest(std::string_view like = "sha256:") const;
};

// Takes a relative path, as in "blobs/sha256/…".
using FindBlob = std::function<std::optional<Blob>(const std::string&)>;

bool is_image_folder(const std::string& folder);
FindBlob blobs_in_folder(const std::string& folder);

// Sorts out, in one pass that a pipe allows, whether a tar archive holds an image or a root file system. It holds
// back the entries that could begin either, until one settles the question.
//
// An image's layers come in any order, and often before their manifest. Those of a plain file are later read where
// they lie. The others are copied, still packed, to an unnamed file of at most `max_copied_bytes`.
class ArchiveSorter {
 public:
  // `add_to_root` gets every entry of a root file system, and none of an image.
  ArchiveSorter(std::shared_ptr<const Fd> archive, uint64_t max_copied_bytes, EntryVisitor add_to_root);

  void add(Entry& entry);
  // Call this after the last entry.
  void finish();

  bool holds_image() const { return kind_ == Kind::image; }
  // Whether entries' contents are left unread, so that the archive's reader may seek past them.
  bool wants_skipping() const { return holds_image() && seekable_; }
  std::optional<Blob> find(std::string name) const;

 private:
  enum class Kind : uint8_t { unknown, image, root };

  void keep(const std::string& name, const Entry& entry);
  Blob copy(const Entry& entry);
  void settle_on_root();

  std::shared_ptr<const Fd> archive_;
  bool seekable_;
  uint64_t max_copied_bytes_;
  EntryVisitor add_to_root_;
  Kind kind_ = Kind::unknown;
  std::vector<Entry> held_;
  std::map<std::string, Blob> blobs_;
  std::map<std::string, std::string> links_;
  size_t kept_ = 0;
  std::shared_ptr<const Fd> copies_;
  uint64_t copied_bytes_ = 0;
};

}  // namespace forkd::image
