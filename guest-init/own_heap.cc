// The agent's heap sees each command's environment, input and output, and goes into snapshots. Wiping it only for a
// commit would miss whatever a newer object covers without overwriting, so each block is wiped as it is freed.

#include <malloc.h>

#include <cstdlib>
#include <cstring>
#include <new>

// NOLINTBEGIN(misc-new-delete-overloads,cert-dcl54-cpp,cppcoreguidelines-no-malloc): the library's `new` uses malloc.
void operator delete(void* block) noexcept {
  if (block != nullptr) ::explicit_bzero(block, ::malloc_usable_size(block));
  std::free(block);
}

void operator delete(void* block, size_t /*bytes*/) noexcept {
  operator delete(block);
}
// NOLINTEND(misc-new-delete-overloads,cert-dcl54-cpp,cppcoreguidelines-no-malloc)
