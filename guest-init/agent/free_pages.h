#pragma once

#include <cstddef>
#include <span>
#include <string>

// Both functions set bits in a bitmap of the physical pages, the lowest first, and lengthen it as needed.
namespace forkd::guest {

// Marks each page that was free at some moment during the call.
void mark_free_pages(std::string& bits);
void mark_own_pages(std::string& bits, std::span<std::byte> pages);

}  // namespace forkd::guest
