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

// Adds the process's children to `found`.
Counts count_process(pid_t pid, std::vector<pid_t>& found) {
  Counts counts{.host_faults = pool::page_faults_of(pid), .private_bytes = pool::measure_usage(pid, -1).private_bytes};
  for (const auto& thread : fs::directory_iterator(cat("/proc/", pid, "/task"))) {
    counts.wake_ups += proc_field(read_file(thread.path() / "status"), "voluntary_ctxt_switches");
    std::istringstream children(read_file(thread.path() / "children"));
    for (pid_t child = 0; children >> child;) found.push_back(child);
  }
  return counts;
}

// What ends during a census, such as the previous clone, is left out of it.
template <typename Read>
void unless_ended(Read read) {
  try {
    read();
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Census::Census() {
  if (::access(kvm_folder, R_OK) != 0 && ::unshare(CLONE_NEWNS) == 0 &&
      ::mount(nullptr, "/", nullptr, MS_REC | MS_SLAVE, nullptr) == 0) {
    ::mount("debugfs", debug_folder, "debugfs", 0, nullptr);
  }
  sees_kvm_ = ::access(kvm_folder, R_OK) == 0;
}

std::map<pid_t, Counts> Census::take() const {
  std::map<pid_t, Counts> all;
  for (std::vector<pid_t> found{::getpid()}; !found.empty();) {
    const pid_t pid = found.back();
    found.pop_back();
    unless_ended([&] { all[pid] = count_process(pid, found); });
  }
  if (!sees_kvm_) return all;
  // A VM's folder is called PID-DESCRIPTOR.
  for (const auto& vm : fs::directory_iterator(kvm_folder)) {
    pid_t pid = 0;
    std::istringstream(vm.path().filename()) >> pid;
    if (!all.contains(pid)) continue;
    unless_ended([&] {
      all[pid].nested_faults = std::stoull(read_file(vm.path() / "pf_taken"));
      all[pid].exits = std::stoull(read_file(vm.path() / "exits"));
    });
  }
  return all;
}

}  // namespace forkd::bench
