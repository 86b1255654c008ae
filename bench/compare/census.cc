#include "bench/compare/census.h"

#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/proc_fields.h"
#include "base/units.h"
#include "pool/vm_process.h"

namespace forkd::bench {
namespace {

namespace fs = std::filesystem;

constexpr const char* debug_folder = "/sys/kernel/debug";
constexpr const char* kvm_folder = "/sys/kernel/debug/kvm";

// Empty for a thread or a process that has just ended, as the previous clone may have.
std::string read_unless_ended(const fs::path& path) {
  try {
    return read_file(path);
  } catch (const Error&) {
    return "";
  }
}

std::vector<fs::path> threads_of(pid_t pid) {
  std::vector<fs::path> threads;
  std::error_code ended;
  for (fs::directory_iterator thread(cat("/proc/", pid, "/task"), ended), end; thread != end; thread.increment(ended)) {
    threads.push_back(thread->path());
  }
  return threads;
}

uint64_t number_in(const fs::path& path) {
  uint64_t number = 0;
  std::istringstream(read_unless_ended(path)) >> number;
  return number;
}

}  // namespace

Census::Census() {
  if (::access(kvm_folder, R_OK) != 0 && ::unshare(CLONE_NEWNS) == 0 &&
      ::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) == 0) {
    ::mount("debugfs", debug_folder, "debugfs", 0, nullptr);
  }
  sees_kvm_ = ::access(kvm_folder, R_OK) == 0;
}

Counts Census::of(pid_t pid) const {
  Counts counts;
  if (sees_kvm_) {
    // A VM's folder is called PID-DESCRIPTOR.
    for (const auto& vm : fs::directory_iterator(kvm_folder)) {
      if (!vm.path().filename().native().starts_with(cat(pid, "-"))) continue;
      counts.nested_faults = number_in(vm.path() / "pf_taken");
      counts.exits = number_in(vm.path() / "exits");
    }
  }
  for (const fs::path& thread : threads_of(pid)) {
    counts.wake_ups += proc_field(read_unless_ended(thread / "status"), "voluntary_ctxt_switches");
  }
  counts.host_faults = pool::page_faults_of(pid);
  counts.private_bytes = pool::measure_usage(pid, -1).private_bytes;
  return counts;
}

std::map<pid_t, Counts> Census::of_descendants() const {
  std::map<pid_t, Counts> all;
  for (std::vector<pid_t> found{::getpid()}; !found.empty();) {
    const pid_t pid = found.back();
    found.pop_back();
    all[pid] = of(pid);
    for (const fs::path& thread : threads_of(pid)) {
      std::istringstream children(read_unless_ended(thread / "children"));
      for (pid_t child = 0; children >> child;) found.push_back(child);
    }
  }
  return all;
}

}  // namespace forkd::bench
