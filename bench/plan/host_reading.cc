#include "bench/plan/host_reading.h"

#include <cpuid.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/file.h"
#include "base/proc_fields.h"
#include "base/units.h"

namespace forkd::bench::plan {
namespace {

// MemFree and MemAvailable leave out the free pages on each CPU's own lists, which can be hundreds of MiB.
uint64_t bytes_on_cpu_lists() {
  constexpr std::string_view label = " count:";
  const std::string zones = read_file("/proc/zoneinfo");
  uint64_t pages = 0;
  for (size_t at = zones.find(label); at != std::string::npos; at = zones.find(label, at + 1)) {
    pages += proc_field(std::string_view(zones).substr(at + 1), "count");
  }
  return pages * page_bytes;
}

uint64_t most_tasks() {
  uint64_t most = std::min(std::stoull(read_file("/proc/sys/kernel/pid_max")),
                           std::stoull(read_file("/proc/sys/kernel/threads-max")));
  rlimit own{};
  check(::getrlimit(RLIMIT_NPROC, &own), "read the limit on processes");
  if (::geteuid() != 0) most = std::min<uint64_t>(most, own.rlim_cur);
  return most;
}

}  // namespace

HostReading read_host() {
  const std::string memory = read_file("/proc/meminfo"), load = read_file("/proc/loadavg");
  return {.memory_bytes = proc_field(memory, "MemTotal") * kib,
          .available_bytes = proc_field(memory, "MemAvailable") * kib + bytes_on_cpu_lists(),
          .tasks = std::stoull(load.substr(load.find('/') + 1)),
          .most_tasks = most_tasks()};
}

uint64_t free_memory_bytes() {
  return proc_field(read_file("/proc/meminfo"), "MemFree") * kib + bytes_on_cpu_lists();
}

CpuReading read_cpus(pid_t daemon) {
  std::istringstream line(read_file("/proc/stat"));
  std::string label;
  uint64_t user = 0, nice = 0, system = 0, idle = 0, io_wait = 0, irq = 0, soft_irq = 0, stolen = 0;
  // The time of guests is part of the first two.
  line >> label >> user >> nice >> system >> idle >> io_wait >> irq >> soft_irq >> stolen;
  const uint64_t busy = user + nice + system + irq + soft_irq;
  std::map<std::string, std::chrono::nanoseconds> threads;
  // The main thread runs the first loop under the program's name. A thread that another loop starts has that loop's.
  std::set<std::string> named_loops;
  std::error_code unseen;
  for (const auto& thread : std::filesystem::directory_iterator(cat("/proc/", daemon, "/task"), unseen)) {
    int64_t ns = 0;
    std::string name;
    std::ifstream(thread.path() / "schedstat") >> ns;
    std::ifstream(thread.path() / "comm") >> name;
    threads.emplace(thread.path(), ns);
    if (name.starts_with("loop-")) named_loops.insert(name);
  }
  timespec own{};
  check(::clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &own), "read the planner's CPU time");
  return {.time = std::chrono::steady_clock::now(),
          .all_ticks = busy + idle + io_wait + stolen,
          .busy_ticks = busy,
          .stolen_ticks = stolen,
          .io_wait_ticks = io_wait,
          .daemon_threads = std::move(threads),
          .daemon_loops = static_cast<uint32_t>(named_loops.size() + 1),
          .generator = std::chrono::seconds(own.tv_sec) + std::chrono::nanoseconds(own.tv_nsec)};
}

CpuUse cpu_use_between(const CpuReading& first, const CpuReading& last) {
  // The kernel's count of I/O wait can go backwards.
  const auto rise = [&](uint64_t CpuReading::* ticks) {
    return static_cast<double>(last.*ticks - std::min(last.*ticks, first.*ticks));
  };
  const double all = std::max(rise(&CpuReading::all_ticks), 1.0);
  const std::chrono::duration<double> elapsed = last.time - first.time;
  std::chrono::nanoseconds busiest{};
  for (const auto& [thread, time] : first.daemon_threads) {
    if (last.daemon_threads.contains(thread)) busiest = std::max(busiest, last.daemon_threads.at(thread) - time);
  }
  return {.busy = rise(&CpuReading::busy_ticks) / all,
          .stolen = rise(&CpuReading::stolen_ticks) / all,
          .io_wait = rise(&CpuReading::io_wait_ticks) / all,
          .daemon_thread = busiest / elapsed,
          .generator = (last.generator - first.generator) / elapsed,
          .daemon_loops = last.daemon_loops};
}

bool cpu_is_emulated() {
  constexpr unsigned hypervisor_leaf = 0x40000000;
  unsigned last_leaf = 0;
  std::array<unsigned, 3> vendor{};
  __cpuid(hypervisor_leaf, last_leaf, vendor[0], vendor[1], vendor[2]);
  return text_of(std::as_bytes(std::span(vendor))) == "TCGTCGTCGTCG";
}

std::string kvm_module() {
  for (const char* module : {"kvm_intel", "kvm_amd", "kvm_pvm"}) {
    if (::access(cat("/sys/module/", module, "/parameters").c_str(), F_OK) == 0) return module;
  }
  return "";
}

}  // namespace forkd::bench::plan
