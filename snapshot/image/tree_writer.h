#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/fd.h"
#include "snapshot/image/entry.h"
#include "snapshot/image/ext4_image.h"

namespace forkd::image {

// Builds a tree of files on a new disk image.
//
// Contents go to the disk at once, while the names stay in memory until finish(). Paths are resolved among those
// names as if the image were the root, so neither ".." nor a symbolic link can lead to the host. Entries may come
// from several archives in turn, each on top of the last.
class TreeWriter {
 public:
  explicit TreeWriter(uint64_t disk_bytes);
  TreeWriter(const TreeWriter&) = delete;
  TreeWriter& operator=(const TreeWriter&) = delete;
  ~TreeWriter();

  // Makes missing parents, and replaces whatever has the name. A folder on a folder keeps its contents.
  void add(const Entry& entry);
  // Removes a name and all below it, if it exists. A symbolic link at the end of the path is not followed.
  void remove(std::string_view path);
  // As `mkdir -p`: what exists keeps its attributes.
  void make_folders(std::string_view path);

  // All that has been added so far becomes "lower". Only that can be hidden, because a container image's whiteout
  // spares the files of its own layer, whether they come before or after it.
  void begin_layer() { ++layer_; }
  void hide_lower(std::string_view path);
  void hide_lower_contents(std::string_view folder);

  uint64_t disk_bytes() const { return disk_bytes_; }
  Fd finish() &&;

 private:
  struct Node;
  struct Folder;
  struct Place;
  enum class Missing : uint8_t { make, give_up };

  Place locate(std::string_view path, Missing missing);
  Folder* locate_folder(std::string_view path, Missing missing);
  void place(const Entry& entry);
  Node make_folder(Folder& parent);
  Node make_hard_link(std::string_view target);
  void erase(Folder& folder, std::string_view name);
  void erase_lower(Folder& folder);
  void release(const Node& node);
  void write(const Folder& folder);

  uint64_t disk_bytes_;
  uint32_t layer_ = 0;
  Ext4Image image_;
  std::unique_ptr<Folder> root_;
};

}  // namespace forkd::image
