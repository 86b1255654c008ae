#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/fd.h"
#include "snapshot/image/entry.h"
#include "snapshot/image/ext4_format.h"

namespace forkd::image {

// A new ext4 file system in a sparse file that has no name. It deals in inodes; TreeWriter adds the paths.
// Once a method has thrown, the image is of no further use.
class Ext4Image {
 public:
  using Inode = uint32_t;
  static constexpr Inode root = 2;

  struct Name {
    std::string_view text;
    Inode inode;
    uint32_t mode;
  };

  // The file is made in $TMPDIR, or else in /var/tmp.
  explicit Ext4Image(uint64_t bytes);

  // Writes anything but a folder, with one link.
  Inode add(const Entry& entry);
  void add_link(Inode number);
  // The last link takes the inode and its blocks with it.
  void drop_link(Inode number);

  // A folder is written once, when all of its names are known. Until then it has only a number.
  Inode reserve_folder();
  void release_folder(Inode number);
  void write_folder(Inode number, Inode parent, const Attributes& attributes, std::span<const Name> names);

  // Returns the finished file, in which every free block is zero.
  Fd finish() &&;

 private:
  Inode allocate(uint32_t mode);
  void write_contents(Inode number, uint64_t size, const PieceSource& contents);
  void write_extended_attributes(Inode number, const Attributes& attributes);
  void erase_free_blocks();

  Fd file_;
  FileSystem fs_;
  bool freed_blocks_ = false;
};

}  // namespace forkd::image
