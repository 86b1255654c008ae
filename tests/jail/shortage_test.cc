#include <catch2/catch.hpp>
#include <csignal>

#include "base/file.h"
#include "base/proc_fields.h"
#include "pool/vm_process.h"
#include "tests/jail/state_disk.h"

namespace forkd::test {
namespace {

// The host's memory pressure outlasts the case that caused it, and would have the next one's requests refused.
constexpr std::string_view despite_pressure = "[limits]\nmemory_pressure = 100\n";

uint64_t page_faults_of_all(const std::vector<proto::Sandbox>& sandboxes) {
  uint64_t faults = 0;
  for (const proto::Sandbox& sandbox : sandboxes) faults += pool::page_faults_of(static_cast<pid_t>(sandbox.vmm_pid()));
  return faults;
}

TEST_CASE("guests that all grow beyond the host's memory are held and paused, however late the daemon is") {
  const std::string cgroups = GENERATE("auto", "none");
  CAPTURE(cgroups);
  constexpr uint64_t count = 24, growth_pages = 24 * mib / page_bytes, own_pages = 16;
  ProbeDaemon daemon;
  const StateDisk disk(daemon);
  // On a slow run the bystander would count as idle, be paused, and find no room to resume.
  const std::string config = cat(despite_pressure, "idle_after = '1h'\n[jail]\ncgroup = '", cgroups, "'");
  daemon.start_with_probe(daemon.configured(config));
  client::Client client = daemon.connect();
  const uint64_t host_bytes = client.status().host_memory_bytes();
  REQUIRE(count * growth_pages * page_bytes > host_bytes);
  const uint64_t oom_kills = counter_in("/proc/vmstat", "oom_kill");

  const proto::Sandbox bystander = client.create("probe");
  std::vector<proto::Sandbox> growers(count);
  for (proto::Sandbox& grower : growers) {
    grower = client.create("probe");
    daemon.ask(grower, "write", 0, own_pages, 1);
  }
  const std::string sum = daemon.ask(growers.front(), "checksum", 0, own_pages);

  // The VMMs find their commands only once the daemon is stopped. They write zeros, since the disk is in memory too.
  for (const proto::Sandbox& grower : growers) ::kill(static_cast<pid_t>(grower.vmm_pid()), SIGSTOP);
  std::vector<uint64_t> calls;
  for (const proto::Sandbox& grower : growers) {
    calls.push_back(start_command(client, grower, bench::probe_command("write", own_pages, growth_pages, 0)));
  }
  client.status();
  ::kill(daemon.pid(), SIGSTOP);
  for (const proto::Sandbox& grower : growers) ::kill(static_cast<pid_t>(grower.vmm_pid()), SIGCONT);
  const bool held = eventually([&] {
    const uint64_t faults = page_faults_of_all(growers);
    std::this_thread::sleep_for(std::chrono::seconds(1));
    return page_faults_of_all(growers) == faults;
  });
  const uint64_t available = proc_field(read_file("/proc/meminfo"), "MemAvailable") * kib;
  ::kill(daemon.pid(), SIGCONT);
  CHECK(held);
  CHECK(available < host_bytes / 8);

  uint64_t finished = 0;
  for (const uint64_t call : calls) {
    proto::Reply reply;
    while (!reply.last()) reply = client.connection().receive(call);
    finished += reply.has_exit() ? 1 : 0;
    if (!reply.has_exit()) CHECK_THAT(reply.error().message(), Catch::Contains("the host ran short of memory"));
  }
  WARN(format_size(available) << " was left while they were held; " << finished << " of " << count << " finished");
  CHECK(daemon.ask(bystander, "ping") == "pong\n");
  // The daemon pauses no more than it has to.
  CHECK(finished * growth_pages * page_bytes > host_bytes / 3);

  // Those that run make room for the others.
  std::erase_if(growers, [&](const proto::Sandbox& grower) {
    const proto::Sandbox::State state = client.inspect(grower.id()).state();
    REQUIRE(state != proto::Sandbox::ENDED);
    if (state == proto::Sandbox::RUNNING) client.remove(grower.id());
    return state == proto::Sandbox::RUNNING;
  });
  CHECK_FALSE(growers.empty());
  for (const proto::Sandbox& grower : growers) {
    REQUIRE(eventually([&] { return client.status().headroom_bytes() > 64 * mib; }));
    CHECK(daemon.ask(grower, "checksum", 0, own_pages) == sum);
    client.remove(grower.id());
  }
  CHECK(counter_in("/proc/vmstat", "oom_kill") == oom_kills);
}

}  // namespace
}  // namespace forkd::test
