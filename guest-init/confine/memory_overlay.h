#pragma once

#include <cstdint>
#include <string>

namespace forkd::guest {

// Makes a block device that reads as `device` does, and keeps what is written to it in memory. Returns its path.
std::string overlay_in_memory(const std::string& device, uint64_t bytes);

}  // namespace forkd::guest
