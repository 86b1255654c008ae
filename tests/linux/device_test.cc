#include <atomic>
#include <catch2/catch.hpp>
#include <future>

#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

void check_branches_during_writes(int branches) {
  const Guest parent(one_vcpu_golden());
  parent.tool("start", "writers");
  for (int round = 0; round < branches; ++round) {
    CAPTURE(round);
    const Guest child = parent.branch();
    CHECK(child.tool("ask", "writers") == "intact");
    CHECK(child.kernel_complaints() == "");
  }
  CHECK(parent.tool("ask", "writers") == "intact");
}

TEST_CASE("branches taken during verified disk writes finish them") {
  check_branches_during_writes(3);
}

TEST_CASE("20 branches taken during verified disk writes all finish them", "[.long]") {
  check_branches_during_writes(20);
}

// Sends a pattern through `cat` and back, again and again, until `stop`. Returns whether it always came back whole.
bool echo_until(const Guest& guest, const std::atomic<bool>& stop) {
  const std::string bytes = pattern_bytes(2, 2);
  while (!stop) {
    if (guest.run({"cat"}, bytes).out != bytes) return false;
  }
  return true;
}

void check_branches_in_mid_stream(int branches) {
  const Guest parent(one_vcpu_golden());
  // One stream is certain to be open and full at each branch, and the other keeps data moving both ways.
  UnreadCommand stalled(parent, {"tool", "emit", "8", "1"});
  std::atomic<bool> stop = false;
  auto echoes = std::async(std::launch::async, [&] { return echo_until(parent, stop); });
  {
    // Also on failure, because the future's destructor waits.
    const std::unique_ptr<std::atomic<bool>, void (*)(std::atomic<bool>*)> stop_echoes(
        &stop, [](auto* flag) { *flag = true; });
    for (int round = 0; round < branches; ++round) {
      const Guest child = parent.branch();
      const std::string message = cat("round ", round);
      CHECK(child.output({"cat"}, message) == message);
      CHECK(parent.output({"cat"}, message) == message);
      // Its copy of the stalled command has no reader to wait for.
      CHECK(eventually([&] { return child.run({"test", "-e", cat("/proc/", stalled.pid())}).status == 1; }));
    }
  }
  CHECK(echoes.get());
  std::string received;
  CHECK(stalled.drain([&](std::string_view bytes) { received += bytes; }) == 0);
  CHECK((received == pattern_bytes(8, 1)));
}

TEST_CASE("after a branch in mid-stream, parent and child run commands at once and the stream is whole") {
  check_branches_in_mid_stream(3);
}

TEST_CASE("20 branches in mid-stream leave the stream whole", "[.long]") {
  check_branches_in_mid_stream(20);
}

TEST_CASE("a child has all that the disk and vsock devices wrote into its parent's memory") {
  const Guest writer(one_vcpu_golden());
  writer.shell("tool emit 2 1 >/tmp/from-disk; sync; echo 1 >/proc/sys/vm/drop_caches");
  const Guest parent = writer.branch();
  // Only the VMM writes these pages of the page cache: the guest's own code just reads them.
  parent.shell("tool expect 2 1 </tmp/from-disk");
  parent.shell("cat >/dev/shm/from-vsock", pattern_bytes(2, 2));
  parent.shell("tool emit 2 3 >/tmp/synced; sync; tool emit 2 4 >/tmp/dirty");

  const Commit commit(parent);
  const Guest child(commit.name());
  const std::string check_all =
      "tool expect 2 1 </tmp/from-disk; tool expect 2 2 </dev/shm/from-vsock;"
      "tool expect 2 3 </tmp/synced; tool expect 2 4 </tmp/dirty";
  CHECK_NOTHROW(child.shell(check_all));
  CHECK_NOTHROW(child.shell("sync; echo 3 >/proc/sys/vm/drop_caches;" + check_all));
  CHECK_NOTHROW(api().verify_snapshot(commit.name()));
}

}  // namespace
}  // namespace forkd::test
