#pragma once

#include <cstddef>
#include <span>
#include <string>

// Both set bits in a list that has one for each physical page, the lowest first, and lengthen it as needed.
namespace forkd::guest {

// The kernel's free pages, each as of some moment during the call.
void mark_free_pages(std::string& bits);
void mark_own_pages(std::string& bits, std::span<std::byte> pages);

}  // namespace forkd::guest
