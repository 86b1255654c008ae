#include <catch2/catch.hpp>

#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

TEST_CASE("a fork bomb, a memory hog and a disk filler in one guest leave its neighbour and the daemon working") {
  const Guest neighbour(one_vcpu_golden());
  neighbour.tool("hold", "resident", 1, 1);
  std::optional<Guest> rogue(one_vcpu_golden());
  const auto check_others_work = [&] {
    CHECK_NOTHROW(neighbour.shell("tool ask resident; tool emit 1 2 >/tmp/file; sync; tool expect 1 2 </tmp/file"));
    CHECK(Guest(one_vcpu_golden()).shell("echo fresh") == "fresh");
  };

  // Reserving most of the disk costs no I/O, and leaves the same end to run into.
  rogue->shell("fallocate -l $(($(stat -f -c '%f * %S' /) - 40 * 1024 * 1024)) /tmp/reserved");
  CHECK_THAT(rogue->run({"sh", "-c", "cat /dev/zero >/tmp/filler"}).err, Catch::Contains("No space left on device"));
  check_others_work();

  // The kernel would refuse so much at once. Huge pages only make it quicker.
  rogue->shell("echo 1 >/proc/sys/vm/overcommit_memory; echo always >/sys/kernel/mm/transparent_hugepage/enabled");
  const uint64_t memory_bytes = api().inspect(rogue->id()).memory_bytes();
  CHECK(rogue->run({"dd", "if=/dev/zero", "of=/dev/null", "count=1", cat("bs=", memory_bytes)}).status == 137);
  check_others_work();

  const uint64_t cpu_ms = api().inspect(rogue->id()).cpu_ms();
  proto::Command bomb = client::make_command({"bash", "-c", "bomb() { while :; do bomb & done; }; bomb 2>/dev/null"});
  bomb.set_detach(true);
  api().run_command(rogue->id(), bomb);
  REQUIRE(eventually([&] { return api().inspect(rogue->id()).cpu_ms() > cpu_ms + 4000; }));
  check_others_work();

  const proto::Sandbox held = api().inspect(rogue->id());
  CHECK(held.state() == proto::Sandbox::RUNNING);
  CHECK(held.private_memory_bytes() < memory_bytes + 8 * mib);
  rogue.reset();
  CHECK(neighbour.kernel_complaints() == "");
}

}  // namespace
}  // namespace forkd::test
