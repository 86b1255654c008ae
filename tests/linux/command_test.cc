#include <catch2/catch.hpp>
#include <thread>

#include "base/file.h"
#include "base/proc_fields.h"
#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

TEST_CASE("the default image is Debian with python3, git, curl and apt") {
  const Guest guest(one_vcpu_golden());
  CHECK(guest.output({"python3", "-c", "print(6*7)"}) == "42");
  CHECK(guest.shell(". /etc/os-release; echo $ID $VERSION_ID $LANG") == "debian 12 C.UTF-8");
  CHECK_THAT(guest.output({"git", "--version"}), Catch::StartsWith("git version"));
  CHECK_THAT(guest.output({"curl", "--version"}), Catch::StartsWith("curl "));
  CHECK_THAT(guest.output({"apt", "--version"}), Catch::StartsWith("apt "));
  CHECK(guest.run({"test", "-s", "/etc/ssl/certs/ca-certificates.crt"}).status == 0);
  CHECK(guest.kernel_complaints() == "");
}

TEST_CASE("a guest's kernel loads modules on demand") {
  const Guest guest(one_vcpu_golden());
  CHECK(guest.shell("test ! -e /sys/module/tun; : </dev/net/tun; cat /sys/module/tun/initstate") == "live");
}

TEST_CASE("a command's three streams and its status arrive") {
  const Guest guest(one_vcpu_golden());
  const std::string input = pattern_bytes(1, 1);
  const auto result = guest.run({"sh", "-c", "cat; echo trouble >&2; exit 3"}, input);
  CHECK((result.out == input));
  CHECK(result.err == "trouble\n");
  CHECK(result.status == 3);
  CHECK(guest.run({"sh", "-c", "kill -KILL $$"}).status == 137);
}

TEST_CASE("a missing command gives status 127 and is named") {
  const Guest guest(one_vcpu_golden());
  const auto result = guest.run({"no-such-program"});
  CHECK(result.status == 127);
  CHECK_THAT(result.err, Catch::Contains("no-such-program"));
  CHECK(guest.run({"/etc/passwd"}).status == 126);
}

TEST_CASE("a background child neither holds a command up nor cuts its output short") {
  const Guest guest(one_vcpu_golden());
  std::string expected;
  for (int number = 1; number <= 100'000; ++number) expected += cat(number, "\n");
  const auto result = guest.run({"sh", "-c", "sleep 300 & echo $! >/tmp/pid; seq 100000"});
  CHECK(result.status == 0);
  CHECK((result.out == expected));
  CHECK(guest.shell("cat /proc/$(cat /tmp/pid)/comm") == "sleep");
}

TEST_CASE("a timeout or a cancelled call ends all that its command started, and nothing else", "[agent]") {
  const Guest guest(one_vcpu_golden());
  const auto sleepers = [&] { return guest.shell("cat /proc/[0-9]*/comm 2>/dev/null | grep -cx sleep || :"); };
  const std::string scatter = "setsid sleep 300 & (setsid sh -c 'sleep 300 &' &); sleep 300";
  guest.shell("setsid sleep 300 >/dev/null 2>&1 &");

  std::optional<UnreadCommand> cancelled(std::in_place, guest, std::vector<std::string>{"sh", "-c", scatter});
  REQUIRE(eventually([&] { return sleepers() == "4"; }));
  cancelled.reset();
  CHECK(eventually([&] { return sleepers() == "1"; }));

  proto::Command timed = client::make_command({"sh", "-c", scatter});
  timed.set_timeout_ms(2000);
  CHECK(api().exec(guest.id(), timed).timed_out());
  CHECK(eventually([&] { return sleepers() == "1"; }));
}

TEST_CASE("a sandbox whose root file system is frozen can be branched, paused and thawed", "[agent]") {
  const Guest guest(one_vcpu_golden());
  guest.shell("fsfreeze -f /; echo late >/root/file 2>/dev/null & until grep -q ') D' /proc/$!/stat; do :; done");
  const Guest branch = guest.branch();
  api().pause(guest.id());
  api().resume(guest.id());
  for (const Guest* each : {&guest, &branch}) {
    CHECK(each->shell("fsfreeze -u /; until test -s /root/file; do :; done; cat /root/file") == "late");
  }
}

void check_stalled_reader(uint64_t stream_bytes) {
  constexpr uint64_t allowance = 8 * mib;
  const Guest guest(one_vcpu_golden());
  const auto agent_bytes = [&] { return proc_field(guest.output({"cat", "/proc/1/status"}), "RssAnon") * kib; };
  const auto daemon_bytes = [] {
    return proc_field(read_file(cat("/proc/", shared_daemon().pid(), "/status")), "RssAnon") * kib;
  };
  const uint64_t agent_before = agent_bytes(), daemon_before = daemon_bytes(), vm_before = guest.private_bytes();

  UnreadCommand writer(guest, {"head", "-c", cat(stream_bytes), "/dev/zero"});
  // What it has written bounds every buffer on the way, also those of a daemon inside the emulated host.
  uint64_t written = 0;
  REQUIRE(eventually([&] {
    std::this_thread::sleep_for(std::chrono::seconds(1));
    const uint64_t now = proc_field(guest.output({"cat", cat("/proc/", writer.pid(), "/io")}), "wchar");
    return now > 0 && std::exchange(written, now) == now;
  }));
  CHECK(written < allowance);
  CHECK(guest.shell("seq 50000 | tail -n 1") == "50000");
  CHECK(agent_bytes() < agent_before + mib);
  CHECK(daemon_bytes() < daemon_before + allowance);
  CHECK(guest.private_bytes() < vm_before + 2 * allowance);

  uint64_t received = 0;
  CHECK(writer.drain([&](std::string_view bytes) { received += bytes.size(); }) == 0);
  CHECK(received == stream_bytes);
  CHECK(agent_bytes() < agent_before + mib);
}

TEST_CASE("a stalled reader holds back its own command only, and memory stays flat") {
  check_stalled_reader(16 * mib);
}

TEST_CASE("a stalled reader of 1 GiB gets all of it, and memory stays flat", "[.long]") {
  check_stalled_reader(gib);
}

}  // namespace
}  // namespace forkd::test
