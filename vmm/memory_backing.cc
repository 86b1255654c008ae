#include "vmm/memory_backing.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "proto/wire_limits.h"

namespace forkd::vmm {
namespace {

// Minor faults matter as much as missing ones: any reader of a hole in the cache plants a page of zeros there, so a
// page that exists is not yet a page that is right.
constexpr uint64_t serve_faults = UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR;
// With no page protected this causes no fault, but it stops the kernel from mapping 15 neighbours with each page.
constexpr uint64_t no_fault_around = UFFDIO_REGISTER_MODE_WP;

int register_range(int userfaultfd, std::span<std::byte> part, uint64_t mode) {
  uffdio_register registration{.range = {reinterpret_cast<uintptr_t>(part.data()), part.size()}, .mode = mode};
  return ::ioctl(userfaultfd, UFFDIO_REGISTER, &registration);
}

}  // namespace

Fd make_userfaultfd(int device) {
  constexpr int flags = O_CLOEXEC | O_NONBLOCK;
  Fd fd(device >= 0 ? ::ioctl(device, USERFAULTFD_IOC_NEW, flags)
                    : static_cast<int>(::syscall(SYS_userfaultfd, flags)));
  uffdio_api api{.api = UFFD_API, .features = UFFD_FEATURE_MISSING_SHMEM | UFFD_FEATURE_MINOR_SHMEM};
  if (fd && ::ioctl(fd.get(), UFFDIO_API, &api) != 0) fd.reset();
  return fd;
}

MemoryBacking::MemoryBacking(uint64_t bytes)
    : range_(reinterpret_cast<std::byte*>(guest_memory_host_address), bytes) {}  // NOLINT(performance-no-int-to-ptr)

std::span<std::byte> MemoryBacking::pages(const proto::PageRun& run) const {
  if ((uint64_t{run.first()} + run.count()) * page_bytes > range_.size()) {
    fail(ErrorCode::damaged, "the snapshot names pages beyond its memory");
  }
  return range_.subspan(run.first() * page_bytes, run.count() * page_bytes);
}

void MemoryBacking::map_range(std::span<std::byte> part, int file) {
  const int flags = MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED_NOREPLACE | (file < 0 ? MAP_ANONYMOUS : 0);
  const uint64_t offset = file < 0 ? 0 : part.data() - range_.data();
  mappings_.emplace_back(part.size(), PROT_READ | PROT_WRITE, flags, file, offset, part.data());
}

void MemoryBacking::map_zeros() {
  map_range(range_, -1);
}

void MemoryBacking::map(const proto::Restore& request, const proto::RestorePlan& plan, std::span<const Fd> files,
                        int userfaultfd) {
  for (const auto& region : plan.regions()) {
    const auto part = pages(region.pages());
    map_range(part, region.has_file() ? files[region.file()].get() : -1);
    if (!region.has_file()) continue;
    if (request.lazy()) {
      check(register_range(userfaultfd, part, serve_faults), "register guest memory with userfaultfd");
    } else if (request.trace()) {
      // Where this fails, the trace shows the neighbours too.
      register_range(userfaultfd, part, no_fault_around);
    }
  }
  if (request.trace()) return;
  // Copying here spares the guest up to two faults a page. For pages that it only reads, no gain was measured.
  for (const auto& run : plan.map_for_writing()) {
    const auto part = pages(run);
    check(retry_interrupted([&] { return ::madvise(part.data(), part.size(), MADV_POPULATE_WRITE); }),
          "map the working set");
  }
}

MemoryHolder::MemoryHolder() {
  Pipe pipe = make_pipe();
  // Not the C library's fork(), whose handlers take locks that the child has no use for.
  pid_ = static_cast<pid_t>(check(::syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0), "fork a holder for the guest's memory"));
  if (pid_ == 0) {
    const auto kept = static_cast<unsigned>(pipe.read_end.get());
    if (kept > 0) ::close_range(0, kept - 1, 0);
    ::close_range(kept + 1, ~0U, 0);
    char never = 0;
    retry_interrupted([&] { return ::read(pipe.read_end.get(), &never, 1); });
    ::_exit(0);
  }
  lifeline_ = std::move(pipe.write_end);
}

}  // namespace forkd::vmm
