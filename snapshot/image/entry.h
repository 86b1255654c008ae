#pragma once

#include <cstdint>
#include <ctime>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace forkd::image {

struct Attributes {
  uint32_t mode = 0;  // Type and permissions, as in stat(2).
  uint32_t uid = 0;
  uint32_t gid = 0;
  timespec modified{};
  std::map<std::string, std::string> extended;
};

// Part of a file. What no piece covers is a hole.
struct Piece {
  uint64_t offset = 0;
  std::string_view bytes;
};
// Gives a file's next piece, which lasts until the following call, or nothing at the end.
using PieceSource = std::function<std::optional<Piece>()>;

// One member of an archive or a folder.
struct Entry {
  std::string path;
  Attributes attributes;
  std::string hard_link;  // If set, `path` is one more name for this earlier path, and the rest is ignored.
  std::string symlink;
  uint32_t device_major = 0;
  uint32_t device_minor = 0;
  uint64_t size = 0;
  PieceSource contents;
  bool has_holes = false;
  std::optional<uint64_t> archive_offset;  // Where the contents lie, if an archive has them whole and uncompressed.
};

}  // namespace forkd::image
