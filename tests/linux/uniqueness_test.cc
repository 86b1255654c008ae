#include <catch2/catch.hpp>
#include <set>
#include <sstream>
#include <thread>

#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

void check_unique_clones(size_t count) {
  const Guest parent(one_vcpu_golden());
  parent.tool("start", "witness");
  const Commit commit(parent);

  std::set<std::string> draws, boot_ids, machine_ids;
  const auto record = [&](const Guest& guest) {
    std::istringstream words(guest.shell(
        "tool ask witness; echo; cd /proc/sys/kernel; exec cat random/boot_id /etc/machine-id hostname /etc/hostname"));
    std::string draw, boot_id, machine_id, kernel_name, file_name;
    REQUIRE(words >> draw >> boot_id >> machine_id >> kernel_name >> file_name);
    draws.insert(draw);
    boot_ids.insert(boot_id);
    machine_ids.insert(machine_id);
    CHECK(kernel_name == guest.id());
    CHECK(file_name == guest.id());
  };

  record(parent);
  for (size_t forked = 0; forked < count / 2; ++forked) record(Guest(commit.name()));
  // A parked VM is renewed at another moment than one that is forked on request.
  api().set_pool(commit.name(), 1);
  for (size_t claimed = count / 2; claimed < count; ++claimed) {
    REQUIRE(eventually([&] { return commit.parked() == 1; }));
    const Guest guest(commit.name());
    CHECK(guest.tier() == proto::Sandbox::CLAIM);
    record(guest);
  }
  CHECK(draws.size() == count + 1);
  CHECK(boot_ids.size() == count + 1);
  CHECK(machine_ids.size() == count + 1);
}

TEST_CASE("clones differ in their first random bytes, boot ID, machine ID and host name") {
  check_unique_clones(8);
}

TEST_CASE("100 clones differ in their first random bytes, boot ID, machine ID and host name", "[.long]") {
  check_unique_clones(100);
}

TEST_CASE("a clone's name resolves, and it has /etc/hosts as that was when it was made") {
  const Guest parent(one_vcpu_golden());
  parent.shell("echo 10.0.0.1 first >>/etc/hosts; echo a-name-much-longer-than-any-sandbox-has >/etc/hostname");
  const Commit linked(parent);
  // What the agent prepared for that commit must not reach a later clone.
  parent.shell("sed -i s/first/second/ /etc/hosts");
  const Guest branch = parent.branch();
  const Commit replaced(parent);

  const auto check_names = [](const Guest& clone, const std::string& added) {
    CHECK(clone.shell("grep 10.0.0.1 /etc/hosts") == "10.0.0.1 " + added);
    CHECK(clone.shell("getent hosts 127.0.1.1 | awk '{print $2}'") == clone.id());
    CHECK(clone.output({"cat", "/etc/hostname"}) == clone.id());
  };
  check_names(Guest(linked.name()), "first");
  check_names(branch, "second");
  check_names(Guest(replaced.name()), "second");
}

TEST_CASE("the wall clock is right for the first command on either clock source") {
  const std::string source = GENERATE("kvm-clock", "tsc");
  const std::string setting = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
  CAPTURE(source);
  const Guest parent(one_vcpu_golden());
  parent.shell(cat("echo ", source, " >", setting));
  // The kernel offers the TSC only once it has calibrated it.
  REQUIRE(eventually([&] { return parent.output({"cat", setting}) == source; }));
  const Commit commit(parent);
  std::this_thread::sleep_for(2 * clock_tolerance);

  const uint64_t forked_ns = unix_time_ns();
  const Guest clone(commit.name());
  CHECK(clone.clock_error(forked_ns).count() < clock_tolerance.count());
  CHECK(clone.output({"cat", setting}) == source);
  CHECK(clone.kernel_complaints() == "");
  CHECK(parent.clock_error(forked_ns).count() < clock_tolerance.count());
}

}  // namespace
}  // namespace forkd::test
