#include "base/mapping.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/file.h"

namespace forkd {

Mapping::Mapping(size_t size, int protection, int flags, int fd, uint64_t offset, void* address) {
  void* start = ::mmap(address, size, protection, flags, fd, static_cast<off_t>(offset));
  check(start == MAP_FAILED ? -1 : 0, "map ", size, " bytes");
  bytes_ = {static_cast<std::byte*>(start), size};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

Mapping map_for_reading(int fd) {
  const uint64_t size = file_size(fd);
  return size == 0 ? Mapping() : Mapping(size, PROT_READ, MAP_PRIVATE, fd);
}

}  // namespace forkd
