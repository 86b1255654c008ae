#include <algorithm>
#include <catch2/catch.hpp>
#include <csignal>

#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

bool is_listed(const Guest& guest) {
  return std::ranges::any_of(api().list_sandboxes(), [&](const auto& sandbox) { return sandbox.id() == guest.id(); });
}

TEST_CASE("an automatic pool parks no VM that fills the disk") {
  const Guest parent(base_golden());
  parent.shell(
      R"(cd /usr/local/bin; printf '#!/bin/sh\nyes | dd of=/filler bs=1M count=5 iflag=fullblock conv=fsync' >true
                  chmod +x true)");
  const Commit commit(parent);
  // That had turned the automatic pool off.
  api().remove_pool(commit.name());
  for (int round = 0; round < 2; ++round) Guest{commit.name()};
  const auto has_failed = [&](const proto::Pool& pool) {
    return pool.snapshot_id() == commit.snapshot().id() &&
           pool.last_error().find("before it could be parked") != std::string::npos;
  };
  REQUIRE(eventually([&] { return std::ranges::any_of(api().list_pools(), has_failed); }));
  CHECK(commit.parked() == 0);
}

TEST_CASE("paused sandboxes, snapshots and pools outlive a restart of the daemon") {
  const std::string show_identity = "cat /proc/sys/kernel/random/boot_id /etc/machine-id /proc/sys/kernel/hostname";
  const Guest guest(one_vcpu_golden());
  const std::string first_answer = guest.tool("hold", "resident", 4, 1);
  const std::string second_answer = cat(std::stoul(first_answer), " 2");
  guest.shell("tool emit 1 2 >/tmp/synced; sync");
  const Commit commit(guest);
  api().set_pool(commit.name(), 2);
  guest.shell("tool emit 1 3 >/tmp/dirty; tool emit 1 4 >/dev/shm/in-memory");
  const std::string identity = guest.shell(show_identity);

  CHECK(api().pause(guest.id()).state() == proto::Sandbox::PAUSED);
  CHECK_THROWS_WITH(guest.run({"true"}), Catch::Contains("paused"));
  CHECK(shared_daemon().stop(SIGTERM) == 0);
  shared_daemon().start();

  CHECK(api().inspect(guest.id()).state() == proto::Sandbox::PAUSED);
  const uint64_t resumed_ns = unix_time_ns();
  CHECK(api().resume(guest.id()).state() == proto::Sandbox::RUNNING);
  CHECK(guest.clock_error(resumed_ns).count() < clock_tolerance.count());
  CHECK(guest.tool("ask", "resident") == second_answer);
  CHECK(guest.shell(show_identity) == identity);
  CHECK_NOTHROW(
      guest.shell("sync; echo 1 >/proc/sys/vm/drop_caches; tool expect 1 2 </tmp/synced;"
                  "tool expect 1 3 </tmp/dirty; tool expect 1 4 </dev/shm/in-memory"));
  CHECK(guest.kernel_complaints() == "");

  CHECK(api().inspect_snapshot(commit.name()).id() == commit.snapshot().id());
  REQUIRE(eventually([&] { return commit.parked() == 2; }));
  const Guest claimed(commit.name());
  CHECK(claimed.tier() == proto::Sandbox::CLAIM);
  CHECK(claimed.tool("ask", "resident") == second_answer);
  CHECK_NOTHROW(claimed.shell("tool expect 1 2 </tmp/synced; test ! -e /tmp/dirty"));
}

TEST_CASE("a guest's panic gives a clear error and its console, and leaves no sandbox") {
  const Guest guest(GENERATE(one_vcpu_golden(), two_vcpu_golden()));
  const uint32_t sandboxes = api().status().sandboxes();
  try {
    guest.run({"sh", "-c", "echo c >/proc/sysrq-trigger"});
    FAIL("the command outlived the kernel");
  } catch (const Error& error) {
    CHECK(error.code() == ErrorCode::guest_failed);
    CHECK_THAT(error.what(), Catch::Contains("panic"));
  }
  CHECK_THAT(guest.console(), Catch::Contains("Kernel panic - not syncing: sysrq triggered crash"));
  const proto::Sandbox ended = api().inspect(guest.id());
  CHECK(ended.state() == proto::Sandbox::ENDED);
  CHECK(ended.vmm_pid() == 0);
  CHECK_FALSE(is_listed(guest));
  CHECK(api().status().sandboxes() == sandboxes - 1);
  CHECK_THROWS_WITH(guest.run({"true"}), Catch::Contains("has ended"));
}

TEST_CASE("a guest that reboots or powers off ends, and says which") {
  const auto [key, reason] = GENERATE(std::pair("b", "reset itself"), std::pair("o", "powered off"));
  const Guest guest(one_vcpu_golden());
  CHECK_THROWS_WITH(guest.shell(cat("echo ", key, " >/proc/sysrq-trigger; sleep 300")), Catch::Contains(reason));
  CHECK_FALSE(is_listed(guest));
}

}  // namespace
}  // namespace forkd::test
