#include <sys/stat.h>

#include <filesystem>

#include "base/file.h"
#include "base/proc_fields.h"
#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "tools/builder/builder.h"

namespace forkd::bench {
namespace {

constexpr uint64_t shared_bytes = 256 * mib;
constexpr uint64_t shared_pages = shared_bytes / page_bytes;
constexpr uint32_t branch_count = 20;

uint64_t anonymous_bytes_of(uint64_t pid) {
  return proc_field(read_file(cat("/proc/", pid, "/status")), "RssAnon") * kib;
}

// By the kernel's count, so that it does not rest on the daemon's own: the anonymous memory of the daemon and of each
// VMM, and the daemon's files in memory. Without page tables.
double memory_in_use(const OwnDaemon& daemon, client::Client& client) {
  std::map<ino_t, uint64_t> files;
  for (const auto& entry : std::filesystem::directory_iterator(cat("/proc/", daemon.pid(), "/fd"))) {
    std::error_code closed;
    struct stat status{};
    const bool in_memory = std::filesystem::read_symlink(entry, closed).native().starts_with("/memfd:");
    if (in_memory && ::stat(entry.path().c_str(), &status) == 0) files[status.st_ino] = status.st_blocks * S_BLKSIZE;
  }
  uint64_t bytes = anonymous_bytes_of(daemon.pid());
  for (const auto& [inode, size] : files) bytes += size;
  for (const auto& sandbox : client.list_sandboxes()) bytes += anonymous_bytes_of(sandbox.vmm_pid());
  return static_cast<double>(bytes);
}

void read_at_once(client::Client& client, const std::vector<proto::Sandbox>& sandboxes) {
  std::vector<proto::Request> requests;
  for (const proto::Sandbox& sandbox : sandboxes) {
    proto::ExecRequest& exec = *requests.emplace_back().mutable_exec();
    exec.set_sandbox(sandbox.id());
    *exec.mutable_command() = client::make_command(probe_command("read", 0, shared_pages));
  }
  call_at_once(client, requests);
}

// How much more memory is in use after `act` than was when the daemon had just started.
template <typename Act>
double cost_from_cold(OwnDaemon& daemon, Act act) {
  daemon.start();
  daemon.evict_files();
  client::Client client = daemon.connect();
  const double before = memory_in_use(daemon, client);
  act(client);
  return memory_in_use(daemon, client) - before;
}

}  // namespace

void measure_sharing(size_t clones, Report& report) {
  OwnDaemon daemon;
  daemon.start();
  {
    client::Client client = daemon.connect();
    const std::string sandbox = builder::boot_probe(client, {.memory_bytes = shared_bytes + 8 * mib}).id();
    client.commit(sandbox, "empty");
    run_or_throw(client, sandbox, probe_command("write", 0, shared_pages, 1));
    client.commit(sandbox, "full");
    for (const char* name : {"empty", "full"}) client.set_pool(name, 0, 0);
  }

  const double idle = cost_from_cold(daemon, [&](client::Client& client) { create_at_once(client, "empty", clones); });
  const double reading = cost_from_cold(
      daemon, [&](client::Client& client) { read_at_once(client, create_at_once(client, "full", clones)); });
  const double branched = cost_from_cold(daemon, [&](client::Client& client) {
    const std::string parent = client.create("full").id();
    std::vector<proto::Sandbox> branches;
    // Each is a snapshot of its own, with a page that no other has.
    for (uint32_t index = 0; index < branch_count; ++index) {
      run_or_throw(client, parent, probe_command("write", index, 1, 2));
      branches.push_back(client.branch(parent).front());
    }
    read_at_once(client, branches);
  });

  report.add("clones", static_cast<double>(clones));
  report.add("shared_bytes", static_cast<double>(shared_bytes));
  report.add("idle_clones_bytes", idle);
  report.add("reading_clones_bytes", reading);
  report.add("clone_copies", (reading - idle) / shared_bytes);
  report.add("branches_20_bytes", branched);
  report.add("branch_copies", branched / shared_bytes);
}

}  // namespace forkd::bench
