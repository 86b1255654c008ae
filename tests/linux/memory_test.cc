#include <catch2/catch.hpp>
#include <thread>

#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

// Ends a resident, given its answer.
void end_holder(const Guest& guest, const std::string& answer) {
  guest.shell(cat("kill ", std::stoul(answer)));
}

TEST_CASE("a sandbox of the default image that has run Python holds at most 6 MiB of private memory") {
  const Guest guest(base_golden());
  guest.output({"python3", "-c", "pass"});
  const uint64_t held = guest.private_bytes();
  WARN("private memory after `python3 -c pass`: " << format_size(held));
  CHECK(held <= 6 * mib);
}

TEST_CASE("a claimed sandbox has paid ahead for the pages that its first command touches") {
  const auto growth = [](const Guest& guest) {
    const uint64_t before = guest.private_bytes();
    guest.output({"true"});
    return std::max(guest.private_bytes(), before) - before;
  };
  const Commit commit{Guest(one_vcpu_golden())};
  const uint64_t forked = growth(Guest(commit.name()));
  // A guest's kernel does work of its own at times, which only ever adds pages.
  constexpr uint32_t claims = 3;
  api().set_pool(commit.name(), claims);
  REQUIRE(eventually([&] { return commit.parked() == claims; }));
  uint64_t least = UINT64_MAX;
  for (uint32_t count = 0; count < claims; ++count) {
    const Guest claimed(commit.name());
    REQUIRE(claimed.tier() == proto::Sandbox::CLAIM);
    least = std::min(least, growth(claimed));
  }
  WARN("`true` adds " << format_size(forked) << " to a fork, and " << format_size(least) << " to a claim");
  CHECK(least <= forked / 2);
}

TEST_CASE("a child that changed 10 MiB stores under 30 MiB") {
  // A file counts twice: on the disk and in the page cache.
  const std::string change = GENERATE("tool hold changed 10 1", "tool emit 10 1 >/tmp/changed; sync");
  const Guest guest(one_vcpu_golden());
  guest.shell(change);
  const uint64_t stored = Commit(guest).snapshot().own_bytes();
  WARN("`" << change << "` stores " << format_size(stored));
  CHECK(stored >= 10 * mib);
  CHECK(stored < 30 * mib);
}

TEST_CASE("a deleted file gives its blocks back to the host, and is in no later snapshot", "[discard]") {
  const Guest guest(one_vcpu_golden());
  const auto written = [&] { return api().inspect(guest.id()).written_disk_bytes(); };
  guest.shell("tool emit 8 1 >/tmp/brief; sync");
  REQUIRE(written() >= 8 * mib);
  guest.shell("rm /tmp/brief");
  CHECK(written() < mib);

  // This file came with the snapshot.
  const std::string block = guest.shell(
      R"(perl -e 'open F, "/usr/local/bin/tool"; $FIBMAP = 1; $n = pack "i", 0; ioctl F, $FIBMAP, $n; print unpack "i", $n')");
  const std::string count_data =
      "dd if=/dev/vda iflag=direct bs=4K count=1 status=none skip=" + block + " | tr -d '\\0' | wc -c";
  REQUIRE(guest.shell(count_data) != "0");
  CHECK(guest.shell("rm /usr/local/bin/tool; " + count_data) == "0");
  CHECK(guest.branch().shell(count_data) == "0");
}

TEST_CASE("a guest that fills and frees 300 MiB gives at least 80% back", "[.long]") {
  constexpr uint64_t filled_mib = 300;
  const Guest guest(one_vcpu_golden());
  const uint64_t before = guest.private_bytes();
  const std::string holder = guest.tool("hold", "filler", filled_mib, 1);
  const uint64_t full = guest.private_bytes();
  REQUIRE(full >= filled_mib * mib);

  end_holder(guest, holder);
  CHECK(eventually([&] { return guest.private_bytes() <= before + filled_mib * mib / 5; }));
  // For the figure only. The kernel reports free pages every two seconds.
  uint64_t after = guest.private_bytes();
  eventually([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(2500));
    const uint64_t now = guest.private_bytes();
    return std::exchange(after, now) < now + mib;
  });
  WARN("private memory: " << format_size(before) << " at first, " << format_size(full) << " when full, and "
                          << format_size(after) << " in the end");
}

TEST_CASE("memory that is freed before a commit is not stored, and the rest holds in a fork") {
  constexpr uint64_t freed_mib = 64;
  // The pages that the parent frees have other bytes in the snapshot beneath it, which discarding brings back.
  const Guest grandparent(one_vcpu_golden());
  const std::string old_holder = grandparent.tool("hold", "old", 16, 1);
  const Guest parent = grandparent.branch();
  end_holder(parent, old_holder);

  parent.tool("hold", "early", 4, 2);
  const std::string holder = parent.tool("hold", "freed", freed_mib, 3);
  parent.tool("hold", "late", 4, 4);
  const uint64_t full = parent.private_bytes();
  end_holder(parent, holder);
  REQUIRE(eventually([&] { return parent.private_bytes() < full - freed_mib * mib * 3 / 4; }));

  const Commit commit(parent);
  CHECK(commit.snapshot().own_bytes() < freed_mib * mib / 2);
  const Guest child(commit.name());
  for (const Guest* guest : {&child, &parent}) {
    CHECK_NOTHROW(guest->shell("tool hold again 16 5; tool ask early; tool ask late"));
  }
  CHECK_NOTHROW(grandparent.tool("ask", "old"));
}

TEST_CASE("free page reporting during cold faults makes progress with one vCPU") {
  constexpr uint64_t freed_mib = 32;
  std::optional<Guest> parent(one_vcpu_golden());
  parent->tool("hold", "kept", 16, 1);
  const std::string cold_holder = parent->tool("hold", "cold", freed_mib, 2);
  const Commit commit(*parent);
  parent.reset();

  // The restart also empties the caches.
  const DaemonFlags on_demand({"--prefetch", "on-demand"});
  const Guest guest(commit.name());
  const std::string warm_holder = guest.tool("hold", "warm", freed_mib, 3);
  const uint64_t full = guest.private_bytes();
  // Pages that were never loaded are reported along with private ones, while others are being faulted in.
  guest.shell(cat("kill ", std::stoul(cold_holder), " ", std::stoul(warm_holder), "; tool ask kept"));
  CHECK(eventually([&] {
    guest.tool("ask", "kept");
    return guest.private_bytes() < full - freed_mib * mib / 2;
  }));
  CHECK_NOTHROW(guest.shell("tool hold again 32 4; tool ask kept"));
  CHECK(guest.kernel_complaints() == "");
}

}  // namespace
}  // namespace forkd::test
