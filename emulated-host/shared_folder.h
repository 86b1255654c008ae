#pragma once

#include <fuse_lowlevel.h>

#include <string>
#include <unordered_map>

#include "base/fd.h"

namespace forkd::emulated {

// A read-only view of a folder, as the operations of libfuse's low-level interface. Each replies, or throws a Refusal.
class SharedFolder {
 public:
  struct Refusal {
    int number;  // An errno.
  };

  explicit SharedFolder(const std::string& root);

  void look_up(fuse_req_t request, fuse_ino_t parent_id, std::string_view name);
  void forget(fuse_req_t request, fuse_ino_t id, uint64_t lookups);
  void attributes(fuse_req_t request, fuse_ino_t id, fuse_file_info* file);
  void read_link(fuse_req_t request, fuse_ino_t id);
  void describe_file_system(fuse_req_t request, fuse_ino_t id);
  void open(fuse_req_t request, fuse_ino_t id, fuse_file_info* file);
  void read(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset, fuse_file_info* file);
  void list(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset, fuse_file_info* file);
  void release(fuse_req_t request, fuse_ino_t id, fuse_file_info* file);

 private:
  struct Node {
    std::string path;
    struct stat status{};
    uint64_t lookups = 0;
  };

  Node& node(fuse_ino_t id);
  int handle(uint64_t number) const;

  std::unordered_map<fuse_ino_t, Node> nodes_;
  std::unordered_map<std::string, fuse_ino_t> ids_by_path_;
  std::unordered_map<uint64_t, Fd> handles_;
  uint64_t last_id_ = FUSE_ROOT_ID;
};

}  // namespace forkd::emulated
