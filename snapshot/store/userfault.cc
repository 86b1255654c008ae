#include "snapshot/store/userfault.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <span>

#include "base/error.h"
#include "proto/wire_limits.h"

namespace forkd::snapshot {
namespace {

constexpr size_t faults_per_read = 32;

uffdio_range range_of(uint32_t first, uint32_t count) {
  return {.start = guest_memory_host_address + (first * page_bytes), .len = count * page_bytes};
}

}  // namespace

std::vector<uint32_t> Userfault::read_faults() {
  std::array<uffd_msg, faults_per_read> messages{};
  const iovec buffer{messages.data(), sizeof messages};
  // The VMM shares O_NONBLOCK with us and could clear it. RWF_NOWAIT is ours alone, where the kernel has it here.
  ssize_t size = has_nowait_ ? ::preadv2(fd(), &buffer, 1, -1, RWF_NOWAIT) : -1;
  if (size < 0 && (!has_nowait_ || errno == EOPNOTSUPP)) {
    has_nowait_ = false;
    size = ::readv(fd(), &buffer, 1);
  }
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return {};
  if (check(size, "read a VM's page faults") == 0 || size % sizeof(uffd_msg) != 0) {
    fail(ErrorCode::guest_failed, "the VMM's descriptor is not a userfaultfd");
  }

  std::vector<uint32_t> pages;
  for (const uffd_msg& message : std::span(messages).first(size / sizeof(uffd_msg))) {
    if (message.event != UFFD_EVENT_PAGEFAULT || (message.arg.pagefault.flags & UFFD_PAGEFAULT_FLAG_WP) != 0) {
      fail(ErrorCode::guest_failed, "the VMM's userfaultfd reported something other than a missing or minor fault");
    }
    // An address below the guest's memory wraps around to one far above.
    const uint64_t page = (message.arg.pagefault.address - guest_memory_host_address) / page_bytes;
    if (page >= guest_pages_) fail(ErrorCode::guest_failed, "the VMM faulted outside its guest's memory");
    pages.push_back(page);
  }
  return pages;
}

Userfault::Mapped Userfault::map(Source source, uint32_t first, uint32_t count) {
  int result = 0;
  int64_t bytes = 0;
  if (source == Source::cache) {
    uffdio_continue request{.range = range_of(first, count)};
    result = ::ioctl(fd(), UFFDIO_CONTINUE, &request);
    bytes = request.mapped;
  } else {
    // In a private mapping this is the kernel's one page of zeros, and the cache keeps its hole.
    uffdio_zeropage request{.range = range_of(first, count)};
    result = ::ioctl(fd(), UFFDIO_ZEROPAGE, &request);
    bytes = request.zeropage;
  }
  if (result == 0) return {count, Obstacle::none};
  if (bytes > 0) return {static_cast<uint32_t>(bytes / page_bytes), Obstacle::none};
  switch (errno) {
    case EEXIST:
      return {0, Obstacle::present};
    case ENOENT:
      return {0, Obstacle::unregistered};
    case EAGAIN:
    case EINTR:
      return {0, Obstacle::busy};
    case ESRCH:
      return {0, Obstacle::exited};
    default:
      const int number = errno;
      fail_errno(number, cat("map page ", first, " into a VM"));
  }
}

// These two fail if the process has gone or has nothing mapped. Nobody waits then.

void Userfault::wake(uint32_t first, uint32_t count) {
  uffdio_range range = range_of(first, count);
  ::ioctl(fd(), UFFDIO_WAKE, &range);
}

void Userfault::unregister() {
  uffdio_range range = range_of(0, guest_pages_);
  ::ioctl(fd(), UFFDIO_UNREGISTER, &range);
  wake(0, guest_pages_);
}

}  // namespace forkd::snapshot
