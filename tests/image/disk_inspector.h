#pragma once

#include <string>

#include "base/fd.h"
#include "proto/api.pb.h"

// Reads disk images with e2fsprogs' own programs, which know nothing of how they were written.
namespace forkd::test {

// What a shell script prints. Throws, quoting that, if it fails. `fd` is its /dev/fd/3.
std::string shell_output(const std::string& script, int fd = -1);

// Writes a chunk's blocks to their place.
void apply_chunk(int disk, const proto::DiskChunk& chunk);

class DiskInspector {
 public:
  // Throws unless e2fsck finds nothing at all to mend.
  explicit DiskInspector(Fd disk);

  int fd() const { return disk_.get(); }
  std::string debugfs(const std::string& command) const;
  std::string contents(const std::string& path) const { return debugfs("cat " + path); }
  std::string stat(const std::string& path) const { return debugfs("stat " + path); }
  bool has(const std::string& path) const { return stat(path).starts_with("Inode:"); }

 private:
  Fd disk_;
};

}  // namespace forkd::test
