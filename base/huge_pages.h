#pragma once

#include <cstdint>

#include "base/units.h"

namespace forkd {

constexpr uint64_t huge_page_bytes = 2 * mib;
constexpr uint32_t pages_per_huge_page = huge_page_bytes / page_bytes;

// Has the kernel keep the 2 MiB at `offset` of a file in shared memory in one huge page, with zeros for its holes. That
// needs no setting, but fails where huge pages are forbidden or none is to be had. The file's bytes stay as they are.
bool make_huge_page(int file, uint64_t offset);

}  // namespace forkd
