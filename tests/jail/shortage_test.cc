#include <fcntl.h>

#include <catch2/catch.hpp>

#include "base/file.h"
#include "tests/jail/state_disk.h"

namespace forkd::test {
namespace {

namespace fs = std::filesystem;

// The host's memory pressure outlasts the case that caused it, and would have the next one's requests refused.
constexpr std::string_view despite_pressure = "[limits]\nmemory_pressure = 100\n";

// Whether the command ran to its end.
bool finishes(client::Client& client, uint64_t call) {
  for (;;) {
    const proto::Reply reply = client.connection().receive(call);
    if (reply.last()) return reply.has_exit() && reply.exit().status() == 0;
  }
}

// The unnamed file that takes the guest's writes to its disk.
Fd open_disk_writes(const ProbeDaemon& daemon, const proto::Sandbox& sandbox) {
  for (const auto& descriptor : fs::directory_iterator(cat("/proc/", sandbox.vmm_pid(), "/fd"))) {
    if (fs::read_symlink(descriptor).native().starts_with(daemon.state_dir() + "/#")) {
      return open_file(descriptor.path(), O_WRONLY | O_APPEND);
    }
  }
  fail(ErrorCode::not_found, "the VMM has no file for its disk");
}

TEST_CASE("idle VMs that all grow beyond the host's memory are ended by the daemon, not by the OOM killer") {
  const std::string cgroups = GENERATE("auto", "none");
  CAPTURE(cgroups);
  constexpr uint64_t count = 24, growth_bytes = 24 * mib;
  ProbeDaemon daemon;
  // On a slow run the bystander would count as idle, be paused, and find no room to resume.
  const std::string config = cat(despite_pressure, "idle_after = '1h'\n[jail]\ncgroup = '", cgroups, "'");
  daemon.start_with_probe(daemon.configured(config));
  client::Client client = daemon.connect();
  REQUIRE(count * growth_bytes > client.status().host_memory_bytes());
  const uint64_t oom_kills = counter_in("/proc/vmstat", "oom_kill");

  const proto::Sandbox bystander = client.create("probe");
  std::vector<proto::Sandbox> growers(count);
  for (proto::Sandbox& grower : growers) grower = client.create("probe");
  std::vector<uint64_t> calls;
  for (const proto::Sandbox& grower : growers) {
    calls.push_back(start_command(client, grower, bench::probe_command("write", 0, growth_bytes / page_bytes, 1)));
  }
  const auto finished = std::ranges::count_if(calls, [&](uint64_t call) { return finishes(client, call); });

  CHECK(counter_in("/proc/vmstat", "oom_kill") == oom_kills);
  CHECK(daemon.ask(bystander, "ping") == "pong\n");
  uint64_t ended = 0;
  for (const proto::Sandbox& grower : growers) {
    const proto::Sandbox now = client.inspect(grower.id());
    if (now.state() != proto::Sandbox::ENDED) continue;
    ++ended;
    CHECK(now.cause() == proto::Sandbox::MEMORY);
    CHECK_THAT(now.end_reason(), Catch::Contains("the host ran out of memory"));
  }
  WARN(finished << " of " << count << " guests finished, and " << ended << " were ended");
  CHECK(ended > 0);
  // The daemon ends no more than it has to.
  CHECK((count - ended) * growth_bytes > client.status().host_memory_bytes() / 3);
}

TEST_CASE("a sandbox that fills the state disk is ended before its neighbours find it full") {
  ProbeDaemon daemon;
  const StateDisk disk(daemon);
  daemon.start_with_probe(daemon.configured(cat(despite_pressure, "disk_reserve = '48M'")));
  client::Client client = daemon.connect();
  const proto::Sandbox filler = client.create("probe"), neighbour = client.create("probe");
  daemon.ask(neighbour, "write", 0, 256, 1);

  // The probe has no disk driver, so the test writes in its place. It stops where a guest would: with the VM.
  Fd file = open_disk_writes(daemon, filler);
  const std::string piece(mib, 'x');
  while (client.inspect(filler.id()).state() == proto::Sandbox::RUNNING) {
    REQUIRE_NOTHROW(write_all(file.get(), bytes_of(piece), "the filler's disk"));
  }
  file.reset();
  const proto::Sandbox ended = client.inspect(filler.id());
  CHECK(ended.cause() == proto::Sandbox::DISK);
  CHECK_THAT(ended.end_reason(), Catch::Contains("the host ran out of disk"));

  REQUIRE(eventually([&] { return client.status().available_disk_bytes() > StateDisk::bytes * 2 / 3; }));
  client.commit(neighbour.id(), "saved");
  CHECK(daemon.ask(client.create("saved"), "checksum", 0, 256) == daemon.ask(neighbour, "checksum", 0, 256));
}

}  // namespace
}  // namespace forkd::test
