#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace forkd {

constexpr uint64_t kib = 1024;
constexpr uint64_t mib = 1024 * kib;
constexpr uint64_t gib = 1024 * mib;

// The size of a page of memory, and of a block of a guest's disk.
constexpr uint64_t page_bytes = 4 * kib;

// "512M", "512m", "512MiB", "512 MB" and "0.5G" are one size: every unit is binary. A bare number counts bytes.
uint64_t parse_size(std::string_view text);
// "250ms", "30s", "1.5m", "1h30m" or "2d". A bare number counts seconds.
std::chrono::milliseconds parse_duration(std::string_view text);

// As in "1.5 GiB".
std::string format_size(uint64_t bytes);

uint64_t unix_time_ns();

}  // namespace forkd
