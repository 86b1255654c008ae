#include "guest-init/agent/free_pages.h"

#include <fcntl.h>
#include <linux/kernel-page-flags.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/fields.h"
#include "base/file.h"
#include "base/mapping.h"
#include "base/packet_socket.h"
#include "base/units.h"

// The kernel lists only the pages in its buddy allocator as free. Those that were freed last, and so matter most, are
// in a cache that each CPU has for each zone, and no call empties those caches. Most of this file is about them.
namespace forkd::guest {
namespace {

void mark(std::string& bits, uint64_t frame) {
  if (bits.size() <= frame / 8) bits.resize(frame / 8 + 1);
  bits[frame / 8] = static_cast<char>(bits[frame / 8] | 1 << frame % 8);
}

// How many pages all of the caches may hold now.
uint64_t cache_limits() {
  const std::string zones = read_file("/proc/zoneinfo");
  uint64_t sum = 0;
  for (std::string_view rest = zones; !rest.empty();) {
    std::string_view line = take_field(rest, '\n');
    if (take_field(line, ':').ends_with(" high") && !line.empty()) sum += std::stoull(std::string(line));
  }
  return sum;
}

// Holds the per-CPU caches of all zones at the smallest size that the kernel allows.
class SmallCaches {
 public:
  SmallCaches() : usual_(read_file(setting)) {
    write_file(setting, cat(INT32_MAX));
    // Each refresh takes a cache a step towards its new limit.
    for (uint64_t before = UINT64_MAX, now = cache_limits(); now < before;
         before = std::exchange(now, cache_limits())) {
      write_file("/proc/sys/vm/stat_refresh", "1");
    }
  }
  SmallCaches(const SmallCaches&) = delete;
  SmallCaches& operator=(const SmallCaches&) = delete;
  ~SmallCaches() {
    const Fd file(::open(setting, O_WRONLY | O_CLOEXEC));
    [[maybe_unused]] const ssize_t written = ::write(file.get(), usual_.data(), usual_.size());
  }

 private:
  static constexpr const char* setting = "/proc/sys/vm/percpu_pagelist_high_fraction";

  std::string usual_;
};

// A CPU that frees many blocks of several pages in a row empties its cache for their zone. Each of these packets is
// one.
void empty_own_cache() {
  {
    // A CPU also holds on to a batch of pages that are on their way to the LRU lists. Any unmapping has it let go.
    const Mapping brief(page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
  }
  constexpr int packets = 64, buffer_bytes = 2 * mib;
  const std::string zeros(12 * kib, '\0');
  const auto [sender, receiver] = make_packet_socket_pair();
  check(::setsockopt(sender.get(), SOL_SOCKET, SO_SNDBUFFORCE, &buffer_bytes, sizeof buffer_bytes), "size a socket");
  for (int count = 0; count < packets; ++count) send_packet(sender.get(), zeros, Wait::no);
}

// Filling a cache writes to the kernel's records of many pages, which each clone would otherwise have to copy.
void fill_own_cache() {
  constexpr size_t bytes = 512 * kib;
  // There is a list for the pages of processes, and one for the kernel's.
  const Mapping movable(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE);
  const Pipe unmovable = make_pipe();
  set_nonblocking(unmovable.write_end.get());
  ::fcntl(unmovable.write_end.get(), F_SETPIPE_SZ, bytes / 2);
  [[maybe_unused]] const ssize_t written = ::write(unmovable.write_end.get(), movable.bytes().data(), bytes);
}

void on_each_cpu(void (*work)()) {
  cpu_set_t all{};
  check(::sched_getaffinity(0, sizeof all, &all), "list the CPUs");
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &all)) continue;
    cpu_set_t one{};
    CPU_SET(cpu, &one);
    if (::sched_setaffinity(0, sizeof one, &one) < 0) continue;
    work();
  }
  check(::sched_setaffinity(0, sizeof all, &all), "return to all CPUs");
}

void mark_with_empty_caches(std::string& bits) {
  const Fd flags = open_file("/proc/kpageflags", O_RDONLY);
  std::array<uint64_t, page_bytes / sizeof(uint64_t)> entries{};
  const SmallCaches small;
  // Any allocation can refill a cache, or hide pages for a moment, so those that one pass misses get another.
  for (int pass = 0; pass < 2; ++pass) {
    on_each_cpu(empty_own_cache);
    for (uint64_t frame = 0;;) {
      const size_t size =
          check(::pread(flags.get(), entries.data(), sizeof entries, static_cast<off_t>(frame * sizeof frame)),
                "list the free pages");
      if (size == 0) break;
      for (const uint64_t entry : std::span(entries).first(size / sizeof frame)) {
        if ((entry >> KPF_BUDDY & 1) != 0) mark(bits, frame);
        ++frame;
      }
    }
  }
}

}  // namespace

void mark_free_pages(std::string& bits) {
  mark_with_empty_caches(bits);
  on_each_cpu(fill_own_cache);
}

// Documentation/admin-guide/mm/pagemap.rst
void mark_own_pages(std::string& bits, std::span<std::byte> pages) {
  constexpr uint64_t present = uint64_t{1} << 63, frame_mask = (uint64_t{1} << 55) - 1;
  const Fd map = open_file("/proc/self/pagemap", O_RDONLY);
  for (size_t offset = 0; offset < pages.size(); offset += page_bytes) {
    uint64_t entry = 0;
    const uint64_t page = reinterpret_cast<uintptr_t>(&pages[offset]) / page_bytes;
    read_at(map.get(), std::as_writable_bytes(std::span(&entry, 1)), page * sizeof entry, "the agent's page map");
    if ((entry & present) != 0 && (entry & frame_mask) != 0) mark(bits, entry & frame_mask);
  }
}

}  // namespace forkd::guest
