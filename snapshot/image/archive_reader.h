#pragma once

#include <functional>
#include <string>

#include "snapshot/image/entry.h"

// Streams the entries of archives and folders. An entry's contents can be read only while it is being visited.
namespace forkd::image {

using EntryVisitor = std::function<void(Entry&)>;

// A tar archive, plain or compressed. `fd` may be a pipe, and `name` is for errors.
void read_tarball(int fd, const std::string& name, const EntryVisitor& visit);

// Paths are relative to the folder. Symbolic links in it are not followed, and mount points come out empty.
void read_folder(const std::string& path, const EntryVisitor& visit);

// Whichever of the two `path` is.
void read_tree(const std::string& path, const EntryVisitor& visit);

// A file's contents, decompressed if it is compressed.
std::string read_decompressed(const std::string& path);

}  // namespace forkd::image
