#pragma once

#include <cstdint>
#include <string_view>

// Files that store only some of their bytes.
namespace forkd {

constexpr uint64_t no_more_data = UINT64_MAX;

// The offset of the first stored byte from `offset` on, or no_more_data.
uint64_t next_data(int file, uint64_t offset, std::string_view what);

// Gives the range's blocks back to the file system, after which they read as zeros. Does nothing on one without holes.
void punch_hole(int file, uint64_t offset, uint64_t bytes, std::string_view what);

}  // namespace forkd
