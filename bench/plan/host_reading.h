#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <map>

#include "bench/plan/step.h"

// Reads this machine's counters.
namespace forkd::bench::plan {

struct HostReading {
  uint64_t memory_bytes = 0;
  uint64_t available_bytes = 0;
  uint64_t tasks = 0;  // Threads, each of which has a process ID.
  uint64_t most_tasks = 0;
  // Only the daemon knows these.
  uint64_t headroom_bytes = 0;
  uint64_t available_disk_bytes = 0;
};
HostReading read_host();
// Unlike what is available, it leaves out the caches that the kernel could drop.
uint64_t free_memory_bytes();

// Since boot, or since the start of the process.
struct CpuReading {
  std::chrono::steady_clock::time_point time;
  uint64_t all_ticks = 0;
  uint64_t busy_ticks = 0;
  uint64_t stolen_ticks = 0;
  uint64_t io_wait_ticks = 0;
  std::map<std::string, std::chrono::nanoseconds> daemon_threads;  // None if the daemon cannot be seen from here.
  uint32_t daemon_loops = 1;
  std::chrono::nanoseconds generator{};
};
CpuReading read_cpus(pid_t daemon);
CpuUse cpu_use_between(const CpuReading& first, const CpuReading& last);

// Whether this process itself runs under QEMU's emulator, as in tools/emulated-host.
bool cpu_is_emulated();
// The module that provides /dev/kvm, or nothing.
std::string kvm_module();

}  // namespace forkd::bench::plan
