#include "base/holes.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"

namespace forkd {

uint64_t next_data(int file, uint64_t offset, std::string_view what) {
  const off_t start = ::lseek(file, static_cast<off_t>(offset), SEEK_DATA);
  return start < 0 && errno == ENXIO ? no_more_data : check(start, "find the data of ", what);
}

void punch_hole(int file, uint64_t offset, uint64_t bytes, std::string_view what) {
  const int result = retry_interrupted([&] {
    return ::fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                       static_cast<off_t>(bytes));
  });
  if (result < 0 && errno != EOPNOTSUPP) check(result, "free blocks of ", what);
}

}  // namespace forkd
