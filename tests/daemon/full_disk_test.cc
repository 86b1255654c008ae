#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "tests/daemon/rig.h"
#include "tests/daemon/small_disk.h"
#include "tests/support/skip.h"

namespace forkd::test {
namespace {

bool can_mount() {
  if (::geteuid() != 0) report_skip("only root can mount a small state disk");
  return ::geteuid() == 0;
}

struct SmallRig : Rig {
  SmallRig(uint64_t bytes, const Setup& setup) {
    daemon.stop(SIGTERM);
    disk.emplace(daemon.state_dir(), bytes);
    start(setup);
    builder::build_probe(admin(), "probe", {.memory_bytes = probe_bytes});
  }

  bool waits(const std::string& id) { return !admin().inspect(id).waits_for().empty(); }

  std::optional<SmallDisk> disk;
};

// The unnamed file that takes the guest's writes to its disk.
Fd open_disk_writes(const Sandbox& sandbox, const std::string& state_dir) {
  for (const auto& descriptor : std::filesystem::directory_iterator(cat("/proc/", sandbox.vmm_pid(), "/fd"))) {
    if (std::filesystem::read_symlink(descriptor).native().starts_with(state_dir + "/#")) {
      return open_file(descriptor.path(), O_WRONLY);
    }
  }
  fail(ErrorCode::not_found, "the VMM has no file for its disk");
}

// The probe has no disk driver, so a test takes the room in its place.
void take_disk_for(const Sandbox& sandbox, const std::string& state_dir, uint64_t bytes) {
  check(::fallocate(open_disk_writes(sandbox, state_dir).get(), 0, 0, static_cast<off_t>(bytes)), "take some disk");
}

}  // namespace

TEST_CASE("A stop that does not fit says so ahead, saves the smallest first, and leaves the rest running") {
  if (!can_mount()) return;
  const Setup setup{.flags = {"--on-stop", "pause"}};
  SmallRig rig(200 * mib, setup);
  // Connections take the loops in turn, so the large ones are on the loop that runs the stop, and the small ones are
  // not.
  Client& large = rig.admin();
  Client small = rig.tenant("small");
  std::map<std::string, uint32_t> pages;
  for (int count = 0; count < 20; ++count) pages[small.create("probe").id()] = pages_per_mib;
  for (const auto& [id, count] : pages) rig.write(id, 0, count, 1);
  EVENTUALLY(rig.admin().status().stop_needs_bytes() > 20 * mib);
  CHECK(rig.admin().status().stop_lacks_bytes() == 0);
  for (int count = 0; count < 4; ++count) {
    const std::string id = large.create("probe").id();
    rig.write(id, 0, pages[id] = 100 * pages_per_mib, 2);
  }
  std::map<std::string, std::string> sums;
  for (const auto& [id, count] : pages) sums[id] = rig.checksum(id, 0, count);
  EVENTUALLY(rig.admin().status().stop_lacks_bytes() > 220 * mib);
  CHECK(rig.metric("stop_lacks_bytes") > 220 * mib);

  CHECK(rig.daemon.stop(SIGTERM) == EXIT_FAILURE);
  CHECK_THAT(rig.daemon.log(), Catch::Contains("cannot be paused, and is left running for the next daemon"));
  EVENTUALLY(rig.vms().size() == 3);
  rig.start(setup);
  for (const Sandbox& sandbox : rig.admin().list_sandboxes()) {
    if (sandbox.tenant() == "small") CHECK(sandbox.state() == Sandbox::PAUSED);
  }
  for (const auto& [id, count] : pages) CHECK(rig.checksum(id, 0, count) == sums.at(id));
}

TEST_CASE("A sandbox that times out on a full disk stands frozen, and is paused once there is room") {
  if (!can_mount()) return;
  SmallRig rig(64 * mib, {});
  const std::string id = rig.admin().create("probe", expiring(1h, proto::ON_TIMEOUT_PAUSE)).id();
  rig.write(id, 0, 8 * pages_per_mib, 1);
  const std::string sum = rig.checksum(id, 0, 8 * pages_per_mib);
  // It is refused at once, or when a part has been written.
  rig.disk->fill(GENERATE(1, 6) * mib);
  rig.admin().update(new_ttl(id, 1ms));
  EVENTUALLY(rig.waits(id));
  CHECK_THAT(rig.admin().inspect(id).waits_for(), Catch::Contains("no room (disk)"));
  CHECK_FAILS(rig.answers(id), conflict, "has timed out");

  rig.disk->make_room();
  EVENTUALLY(rig.state(id) == Sandbox::PAUSED);
  CHECK(rig.admin().inspect(id).cause() == Sandbox::TIMEOUT);
  CHECK_FALSE(rig.waits(id));
  rig.admin().update(new_ttl(id, 1h));
  rig.admin().resume(id);
  CHECK(rig.checksum(id, 0, 8 * pages_per_mib) == sum);
}

TEST_CASE("A sandbox that times out over its tenant's quota stands frozen until something lets it go") {
  const Setup setup{.config = "tenants.frugal.disk = '2M'", .flags = {"--on-stop", "pause"}};
  Rig rig(setup);
  const Sandbox sandbox = rig.tenant("frugal").create("probe", expiring(1h, proto::ON_TIMEOUT_PAUSE));
  const std::string& id = sandbox.id();
  rig.write(id, 0, 4 * pages_per_mib, 1);
  const std::string sum = rig.checksum(id, 0, 4 * pages_per_mib);
  rig.admin().update(new_ttl(id, 500ms));
  EVENTUALLY(rig.admin().inspect(id).waits_for().find("tenant_disk") != std::string::npos);

  SECTION("a longer TTL") {
    CHECK(rig.admin().update(new_ttl(id, 1h)).waits_for().empty());
    CHECK(rig.checksum(id, 0, 4 * pages_per_mib) == sum);
  }
  SECTION("a resume") {
    const Sandbox frozen = rig.admin().inspect(id), resumed = rig.admin().resume(id);
    CHECK(resumed.waits_for().empty());
    CHECK(resumed.expires_unix_ns() > frozen.expires_unix_ns());
  }
  SECTION("its removal") {
    rig.admin().remove(id);
    EVENTUALLY(rig.vms().empty());
  }
  SECTION("a stop, which no quota holds up") {
    CHECK(rig.daemon.stop(SIGTERM) == 0);
    rig.start(setup);
    CHECK(rig.admin().update(new_ttl(id, 1h)).cause() == Sandbox::TIMEOUT);
    rig.admin().resume(id);
    CHECK(rig.checksum(id, 0, 4 * pages_per_mib) == sum);
  }
}

TEST_CASE("A pause leaves out the compaction that it has no room for") {
  if (!can_mount()) return;
  SmallRig rig(128 * mib, {.config = "limits.disk_reserve = '1M'"});
  const std::string id = rig.create();
  rig.write(id, 0, 40 * pages_per_mib, 1);
  rig.admin().pause(id);
  rig.admin().resume(id);
  rig.write(id, 0, 24 * pages_per_mib, 2);
  const std::string sum = rig.checksum(id, 0, 40 * pages_per_mib);
  rig.disk->fill(30 * mib);
  rig.admin().pause(id);
  CHECK(rig.admin().inspect(id).stored_bytes() > 60 * mib);
  rig.admin().resume(id);
  CHECK(rig.checksum(id, 0, 40 * pages_per_mib) == sum);
}

TEST_CASE("A commit stops at the disk's reserve, and a paused sandbox resumes inside it") {
  if (!can_mount()) return;
  SmallRig rig(64 * mib, {.config = "limits.disk_reserve = '16M'"});
  const std::string id = rig.create(), paused = rig.create();
  rig.admin().pause(paused);
  rig.write(id, 0, 12 * pages_per_mib, 1);
  rig.disk->fill(20 * mib);
  CHECK_REFUSED(rig.admin().commit(id, "large"), "disk");
  CHECK(rig.answers(id));

  rig.disk->fill(8 * mib);
  EVENTUALLY(rig.admin().status().available_disk_bytes() < 16 * mib);
  CHECK_REFUSED(rig.create(), "disk");
  rig.admin().resume(paused);
  CHECK(rig.answers(paused));
}

TEST_CASE("The tenant that fills the disk has to wait, and nobody is ended") {
  if (!can_mount()) return;
  SmallRig rig(128 * mib, {.config = "limits.disk_reserve = '16M'"});
  Client greedy = rig.tenant("greedy"), modest = rig.tenant("modest");
  // The largest of all is not the greedy tenant's.
  const Sandbox bystander = modest.create("probe");
  take_disk_for(bystander, rig.daemon.state_dir(), 12 * mib);
  std::vector<Sandbox> writers(13);
  for (Sandbox& writer : writers) writer = greedy.create("probe");
  for (const Sandbox& writer : writers) take_disk_for(writer, rig.daemon.state_dir(), 3 * mib);
  rig.disk->fill(24 * mib);
  for (const Sandbox& writer : writers) EVENTUALLY(rig.waits(writer.id()));
  CHECK_FALSE(rig.waits(bystander.id()));
  CHECK_REFUSED(greedy.commit(writers[0].id(), "more"), "disk");
  modest.commit(bystander.id(), "saved");
  CHECK(rig.answers(modest.create("saved").id()));

  // Only a VMM that has been broken into can make its file this long.
  const auto too_long = static_cast<off_t>(2 * writers.back().disk_bytes() + page_bytes);
  REQUIRE(::ftruncate(open_disk_writes(writers.back(), rig.daemon.state_dir()).get(), too_long) == 0);
  EVENTUALLY(rig.state(writers.back().id()) == Sandbox::ENDED);
  writers.pop_back();

  rig.disk->make_room();
  for (const Sandbox& writer : writers) {
    EVENTUALLY(!rig.waits(writer.id()));
    CHECK(rig.answers(writer.id()));
  }
  CHECK_THAT(rig.daemon.log(), !Catch::Contains("cannot hold"));
}

TEST_CASE("With neither memory nor disk, a sandbox of the tenant that holds the most is ended") {
  if (!can_mount()) return;
  const auto with_memory = [](std::string_view memory) {
    return Setup{.config = cat("limits.host_reserve = '2M'\nlimits.growth_reserve = 0\nlimits.memory = '", memory, "'"),
                 .flags = {"--on-stop", "keep"}};
  };
  SmallRig rig(64 * mib, with_memory("1G"));
  Client greedy = rig.tenant("greedy");
  const std::string largest = rig.tenant("modest").create("probe").id();
  const std::string larger = greedy.create("probe").id(), smaller = greedy.create("probe").id();
  rig.write(largest, 0, 30 * pages_per_mib, 1);
  rig.write(larger, 0, 25 * pages_per_mib, 2);
  rig.write(smaller, 0, 15 * pages_per_mib, 3);
  rig.disk->fill(4 * mib);
  rig.start(with_memory("60M"));
  EVENTUALLY(rig.state(larger) == Sandbox::ENDED);
  CHECK(rig.admin().inspect(larger).cause() == Sandbox::MEMORY);
  CHECK(rig.answers(largest));
  CHECK(rig.answers(smaller));
}

}  // namespace forkd::test
