#include "pool/process_memory.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/proc_fields.h"
#include "proto/wire_limits.h"

namespace forkd::pool {
namespace {

[[noreturn]] void fail_process_ended() {
  fail(ErrorCode::guest_failed, "the VM ended while its memory was being read");
}

void read_process_file(int file, std::span<std::byte> buffer, uint64_t offset) {
  try {
    read_at(file, buffer, offset, "the VM's memory");
  } catch (const Error& error) {
    if (error.code() == ErrorCode::damaged) fail_process_ended();
    throw;
  }
}

// Throws if the process has let go of its memory, which it does some time before its pidfd says that it has ended.
std::string status_of_living(const std::string& folder) {
  std::string status;
  try {
    status = read_file(folder + "status");
  } catch (const Error& error) {
    if (error.code() == ErrorCode::exhausted) throw;
  }
  if (proc_field(status, "VmSize") == 0) fail_process_ended();
  return status;
}

// Documentation/admin-guide/mm/pagemap.rst
PageUse use_of(uint64_t entry) {
  constexpr uint64_t exclusive = uint64_t{1} << 56, file = uint64_t{1} << 61, swapped = uint64_t{1} << 62,
                     present = uint64_t{1} << 63;
  if ((entry & (present | swapped)) == 0) return PageUse::untouched;
  if ((entry & file) != 0) return PageUse::mapped;
  return (entry & (exclusive | swapped)) != 0 ? PageUse::written : PageUse::shared;
}

}  // namespace

ProcessMemory::ProcessMemory(pid_t pid, pid_t vmm_pid, int vmm_pidfd) {
  // Everything is opened through one descriptor, which stays with this process even if its ID is reused.
  const Fd folder(::open(cat("/proc/", pid).c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!folder && errno == ENOENT) fail_process_ended();
  const std::string path = cat("/proc/self/fd/", check(folder.get(), "open /proc/", pid), "/");
  const bool related = pid == vmm_pid || std::cmp_equal(proc_field(status_of_living(path), "PPid"), vmm_pid);
  pollfd ended{.fd = vmm_pidfd, .events = POLLIN};
  if (::poll(&ended, 1, 0) != 0) fail_process_ended();
  if (!related) fail(ErrorCode::guest_failed, "the VMM named a process that is not its own");
  try {
    pagemap_ = open_file(path + "pagemap", O_RDONLY);
    memory_ = open_file(path + "mem", O_RDONLY);
  } catch (const Error& error) {
    status_of_living(path);
    fail(error.code(), "cannot read the memory of process ", pid, " (", error.what(),
         "); as root, forkd needs CAP_SYS_PTRACE, and otherwise kernel.yama.ptrace_scope of 0 or 1");
  }
}

std::vector<PageUse> ProcessMemory::page_uses(uint64_t memory_bytes) const {
  constexpr size_t entries_per_read = 16384;
  std::vector<PageUse> uses(memory_bytes / page_bytes);
  std::vector<uint64_t> buffer(entries_per_read);
  for (size_t first = 0; first < uses.size(); first += entries_per_read) {
    const auto entries = std::span(buffer).first(std::min(entries_per_read, uses.size() - first));
    read_process_file(pagemap_.get(), std::as_writable_bytes(entries),
                      (guest_memory_host_address / page_bytes + first) * sizeof(uint64_t));
    std::ranges::transform(entries, std::span(uses).subspan(first).begin(), use_of);
  }
  return uses;
}

void ProcessMemory::read(uint64_t first_page, std::span<std::byte> pages) const {
  read_process_file(memory_.get(), pages, guest_memory_host_address + first_page * page_bytes);
}

}  // namespace forkd::pool
