#include "guest-init/confine/disk_quota.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/packet_socket.h"

namespace forkd::guest {

void DiskQuota::set(uint64_t bytes) {
  if (bytes == bytes_) return;
  ballast_.reset();
  bytes_ = 0;
  if (bytes == 0) return;

  struct statvfs disk{};
  check(::statvfs("/", &disk), "measure the disk");
  if (const uint64_t free_bytes = disk.f_bavail * disk.f_frsize; free_bytes > bytes) {
    const Fd file = open_unnamed_file("/");
    // This only marks the blocks as taken. If a process has just taken some itself, fewer are left.
    if (::fallocate(file.get(), 0, 0, static_cast<off_t>(free_bytes - bytes)) < 0 && errno != ENOSPC) {
      fail_errno(errno, "set the disk quota");
    }
    auto [sender, receiver] = make_packet_socket_pair();
    send_packet(sender.get(), "ballast", Wait::yes, std::array{file.get()});
    ballast_ = std::move(receiver);
  }
  bytes_ = bytes;
}

}  // namespace forkd::guest
