#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/fd.h"

namespace forkd::emulated {

// Shows a folder to the emulated host by answering its kernel's FUSE requests. It has no way to write.
//
// The cloud kernel has no 9p. virtiofsd needs root or a range of subordinate IDs, and mounts of its own to be
// read-only, none of which an ordinary user or a container can count on.
class FileServer {
 public:
  explicit FileServer(const std::string& root);

  // Every request gets a reply. Where FUSE wants none, its `unique` is zero. Throws if the request is malformed.
  std::string answer(std::string_view request);
  // Answers until the stream ends.
  void serve(int stream);

 private:
  struct Node {
    std::string path;
    struct stat status{};
    uint64_t lookups = 0;
  };

  std::string dispatch(uint32_t opcode, uint64_t node_id, std::string_view body);
  Node& node(uint64_t id);
  int handle(uint64_t number) const;
  std::string look_up(uint64_t parent_id, std::string_view name);
  void forget(uint64_t id, uint64_t lookups);
  std::string attributes(uint64_t id);
  std::string open(uint64_t id);

  std::unordered_map<uint64_t, Node> nodes_;
  std::unordered_map<std::string, uint64_t> ids_by_path_;
  std::unordered_map<uint64_t, Fd> handles_;
  uint64_t last_id_;
};

}  // namespace forkd::emulated
