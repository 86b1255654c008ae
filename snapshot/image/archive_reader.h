#pragma once

#include <functional>
#include <string>

#include "snapshot/image/entry.h"

// Streams the entries of archives and folders. An entry's contents can be read only while it is being visited.
namespace forkd::image {

using EntryVisitor = std::function<void(Entry&)>;

struct ByteStream {
  // The bytes last until the following call, and are empty at the end.
  std::function<std::string_view()> next;
  // Optional. Passes over at most that many bytes, and returns their number.
  std::function<uint64_t(uint64_t)> skip;
};

// A tar archive, plain or compressed. `name` is for errors.
void read_tarball(const ByteStream& stream, const std::string& name, const EntryVisitor& visit);
// The same, for one that is decompressed already. An empty stream has no entries.
void read_plain_tarball(const ByteStream& stream, const std::string& name, const EntryVisitor& visit);

// The compression is told from the first bytes. A stream without any passes through.
ByteStream decompressed(ByteStream stream, const std::string& name);

// Paths are relative to the folder. Symbolic links in it are not followed, and mount points come out empty.
void read_folder(const std::string& path, const EntryVisitor& visit);

// A file's contents, decompressed if it is compressed.
std::string read_decompressed(const std::string& path);

}  // namespace forkd::image
