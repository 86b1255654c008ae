#include "base/huge_pages.h"

#include <sys/mman.h>

#include <memory>

#include "base/error.h"
#include "base/mapping.h"

namespace forkd {

bool make_huge_page(int file, uint64_t offset) {
  // MADV_COLLAPSE came with Linux 6.1, after Debian 12's C library.
  constexpr int collapse = 25;
  // The kernel gives up at once on a page that someone else holds for a moment.
  constexpr int most_attempts = 3;

  const Mapping room(2 * huge_page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
  void* aligned = room.bytes().data();
  size_t space = room.bytes().size();
  std::align(huge_page_bytes, huge_page_bytes, aligned, space);
  if (::mmap(aligned, huge_page_bytes, PROT_READ, MAP_SHARED | MAP_FIXED, file, static_cast<off_t>(offset)) !=
      aligned) {
    return false;
  }
  // The kernel leaves holes alone while any process has the file registered with a userfaultfd.
  if (::madvise(aligned, huge_page_bytes, MADV_POPULATE_READ) != 0) return false;
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    if (::madvise(aligned, huge_page_bytes, collapse) == 0) return true;
    if (errno != EAGAIN) break;
  }
  return false;
}

}  // namespace forkd
