#include "tests/daemon/small_disk.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "base/install_paths.h"
#include "base/units.h"

namespace forkd::test {

SmallDisk::SmallDisk(std::string folder, uint64_t bytes) : folder_(std::move(folder)) {
  // The mount, and with it the loop device, then goes with this process, however that ends.
  check(::unshare(CLONE_NEWNS), "make a mount namespace");
  check(::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "make the mounts private");
  const Fd image = make_memory_file("small-disk");
  check(::ftruncate(image.get(), static_cast<off_t>(bytes)), "size the disk");
  // The emulated host has not loaded the driver.
  constexpr const char* script = R"(
      test -e /dev/loop-control || insmod "$2"
      mke2fs -qF -t ext4 -b 4096 -i 4096 -m 0 /proc/self/fd/3
      mount --no-canonicalize -o loop /proc/self/fd/3 "$1")";
  const std::string driver = shared_file("kernel/modules/kernel/drivers/block/loop.ko.xz");
  const int status = Child({"sh", "-ec", script, "sh", folder_, driver},
                           {.descriptors = {{image.get(), 3}}, .environment = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}})
                         .wait();
  if (status != 0) fail(ErrorCode::internal, "mounting a loop device ended with status ", status);
}

SmallDisk::~SmallDisk() {
  ::umount2(folder_.c_str(), MNT_DETACH);
}

uint64_t SmallDisk::used_bytes() const {
  struct statvfs disk{};
  check(::statvfs(folder_.c_str(), &disk), "examine ", folder_);
  return (disk.f_blocks - disk.f_bfree) * disk.f_frsize;
}

void SmallDisk::fill(uint64_t slack_bytes) {
  if (!filler_) filler_ = open_unnamed_file(folder_);
  auto size = static_cast<off_t>(file_size(filler_.get()));
  for (auto piece = static_cast<off_t>(16 * mib); piece >= static_cast<off_t>(page_bytes); piece /= 16) {
    while (::fallocate(filler_.get(), 0, size, piece) == 0) size += piece;
    if (errno != ENOSPC) fail_errno(errno, "fill the disk");
  }
  size = std::max<off_t>(size - static_cast<off_t>(slack_bytes), 0);
  if (slack_bytes > 0) check(::ftruncate(filler_.get(), size), "leave some room on the disk");
}

}  // namespace forkd::test
