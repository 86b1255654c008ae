#include "emulated-host/init/disk_room.h"

#include <sys/statvfs.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/proc_fields.h"
#include "base/units.h"
#include "emulated-host/job.h"

namespace forkd::emulated {
namespace {

struct statvfs examine_state_disk() {
  struct statvfs disk{};
  check(::statvfs(inner_state_dir, &disk), "examine the state disk");
  return disk;
}

}  // namespace

uint64_t unbacked_bytes() {
  const uint64_t free_bytes = examine_state_disk().f_bfree * page_bytes;
  const std::string meminfo = read_file("/proc/meminfo");
  return free_bytes + (proc_field(meminfo, "Dirty") + proc_field(meminfo, "Writeback")) * kib;
}

void limit_state_disk(uint64_t unbacked_bytes, uint64_t outer_free_bytes) {
  // What ext4 holds back by itself. It also leaves the image room for the journal and inodes.
  constexpr uint64_t least_bytes = 16 * mib;
  const uint64_t held_bytes = unbacked_bytes - std::min(unbacked_bytes, outer_free_bytes) + least_bytes;
  write_file("/sys/fs/ext4/vda/reserved_clusters",
             cat(std::min(held_bytes / page_bytes, examine_state_disk().f_blocks)));
}

}  // namespace forkd::emulated
