#include <catch2/catch.hpp>
#include <sstream>
#include <thread>

#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

void check_sleepers(int snapshots) {
  const Guest parent(two_vcpu_golden());
  parent.tool("start", "sleepers");
  for (int round = 0; round < snapshots; ++round) {
    const Guest child = parent.branch();
    // A command would wake the guest. Reading its console does not.
    std::string console;
    const bool woke = eventually([&] {
      console = child.console();
      return console.find(child.id() + ": cpu 0 woke") != std::string::npos &&
             console.find(child.id() + ": cpu 1 woke") != std::string::npos;
    });
    CAPTURE(round, console);
    REQUIRE(woke);
  }
  CHECK(parent.tool("ask", "sleepers") == "intact");
  CHECK(parent.kernel_complaints() == "");
}

TEST_CASE("a sleeper on each vCPU wakes by itself in separate snapshots") {
  check_sleepers(6);
}

TEST_CASE("a sleeper on each vCPU wakes by itself in 200 separate snapshots", "[.long]") {
  check_sleepers(200);
}

TEST_CASE("vector registers survive two generations of forks") {
  const Guest parent(two_vcpu_golden());
  parent.tool("start", "vectors");
  const Guest child = parent.branch();
  const Guest grandchild = child.branch();
  for (const Guest* guest : {&grandchild, &child, &parent}) CHECK(guest->tool("ask", "vectors") == "intact");
}

// Whether each whole line is "HOST NUMBER", with numbers that rise by one.
bool counts_without_a_gap(const std::string& console) {
  const size_t start = console.find('\n') + 1;
  std::istringstream lines(console.substr(start, console.rfind('\n') + 1 - start));
  std::optional<uint64_t> previous;
  std::string host;
  for (uint64_t number = 0; lines >> host >> number; previous = number) {
    if (previous && number != *previous + 1) return false;
  }
  return previous && lines.eof();
}

void check_console_flood(int snapshots) {
  const Guest parent(one_vcpu_golden());
  parent.tool("start", "flood");
  for (int round = 0; round < snapshots; ++round) {
    const Guest child = parent.branch();
    std::string console;
    const bool carried_on = eventually([&] {
      console = child.console();
      return console.find(child.id()) != console.rfind(child.id());
    });
    CAPTURE(round, console);
    REQUIRE(carried_on);
    CHECK(counts_without_a_gap(console));
    CHECK(child.tool("ask", "flood") == "intact");
  }
}

TEST_CASE("snapshots taken under heavy console output resume") {
  check_console_flood(3);
}

TEST_CASE("20 snapshots taken under heavy console output all resume", "[.long]") {
  check_console_flood(20);
}

void check_wait_in_pool(std::chrono::seconds wait) {
  const Commit commit{Guest(two_vcpu_golden())};
  api().set_pool(commit.name(), 1);
  REQUIRE(eventually([&] { return commit.parked() == 1; }));
  std::this_thread::sleep_for(wait);

  const uint64_t claimed_ns = unix_time_ns();
  const Guest guest(commit.name());
  CHECK(guest.clock_error(claimed_ns).count() < clock_tolerance.count());
  CHECK(guest.tier() == proto::Sandbox::CLAIM);
  // The kernel's watchdogs look every four seconds.
  guest.output({"sleep", "5"});
  CHECK(guest.kernel_complaints() == "");
}

TEST_CASE("after a wait in the warm pool the wall clock is right and the kernel's log is clean") {
  check_wait_in_pool(std::chrono::seconds(5));
}

// Longer than a soft lockup (20 s), an RCU stall (21 s) and a hung task (120 s).
TEST_CASE("after minutes in the warm pool the wall clock is right and the kernel's log is clean", "[.long]") {
  check_wait_in_pool(std::chrono::seconds(130));
}

}  // namespace
}  // namespace forkd::test
