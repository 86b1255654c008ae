#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Small files that carry a magic, a version, their length and a checksum around a payload.
namespace forkd::snapshot {

// Of the manifests, indices, layers and references that this build writes.
constexpr uint32_t format_version = 1;

struct FileType {
  std::string_view magic;  // Eight characters.
  uint32_t version;        // The one to write, and the newest that can be read.
};

struct CheckedContents {
  uint32_t version = 0;
  std::string payload;
};

// Atomic and durable.
void write_checked_file(const std::string& path, FileType type, std::string_view payload);
// A missing file is ErrorCode::not_found, a failed check ErrorCode::damaged, a newer version ErrorCode::unsupported.
CheckedContents read_checked_file(const std::string& path, FileType type);

// The same, on bytes in memory. `what` names them in errors.
std::string wrap_checked(FileType type, std::string_view payload);
CheckedContents unwrap_checked(std::string_view bytes, FileType type, std::string_view what);

// The payload of bytes whose checksum someone else has checked, in constant time. It starts at a multiple of 8.
std::string_view peek_checked(std::string_view bytes, FileType type, std::string_view what);

}  // namespace forkd::snapshot
