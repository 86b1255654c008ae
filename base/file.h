#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "base/fd.h"

namespace forkd {

// Adds O_CLOEXEC. A missing file is ErrorCode::not_found.
Fd open_file(const std::string& path, int flags, mode_t mode = 0600);

// A file in `folder` that has no name, and so vanishes with its last descriptor.
Fd open_unnamed_file(const std::string& folder);

uint64_t file_size(int fd);
std::string read_file(const std::string& path);

// For files that must exist already, such as those of /proc and /sys.
void write_file(const std::string& path, std::string_view contents);

// Atomic and durable: after a crash, `path` holds the old contents or the new.
void replace_file(const std::string& path, std::string_view contents);
void sync_folder(const std::string& path);

// A file in memory, which can be sealed.
Fd make_memory_file(const char* name);
// A file in memory that no holder of the descriptor can change.
Fd make_sealed_file(const char* name, std::string_view contents);
void seal_file(int fd);

}  // namespace forkd
