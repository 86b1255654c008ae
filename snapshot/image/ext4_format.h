#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

struct struct_ext2_filsys;

namespace forkd::image {

struct FreeFileSystem {
  void operator()(struct_ext2_filsys* file_system) const;
};
using FileSystem = std::unique_ptr<struct_ext2_filsys, FreeFileSystem>;

// Lays out ext4 in an empty file. The root folder's inode is reserved, and is the caller's to write.
FileSystem format_ext4(int fd, uint64_t bytes);

// Throws if libext2fs reported a failure. Running out of blocks or inodes is ErrorCode::exhausted.
void check_ext4(long code, std::string_view operation);

}  // namespace forkd::image
