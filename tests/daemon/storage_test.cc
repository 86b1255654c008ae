#include <unistd.h>

#include <filesystem>

#include "tests/daemon/rig.h"
#include "tests/daemon/small_disk.h"
#include "tests/support/skip.h"

// What the state folder holds, and what works when it is full.
namespace forkd::test {
namespace {

uint64_t snapshot_bytes(Rig& rig) {
  rig.admin().collect_garbage();
  uint64_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(rig.daemon.state_dir() + "/snapshots/data")) {
    std::error_code gone;
    const uint64_t size = file.file_size(gone);
    bytes += gone ? 0 : size;
  }
  return bytes;
}

}  // namespace

TEST_CASE("Pausing and resuming again and again stores at most twice what the sandbox holds, and inspect shows it") {
  constexpr uint32_t pages = 2 * pages_per_mib, cycles = 20;
  Rig rig;
  const uint64_t golden = snapshot_bytes(rig);
  const std::string id = rig.create();
  CHECK(rig.admin().inspect(id).stored_bytes() == 0);
  for (uint32_t cycle = 0; cycle < cycles; ++cycle) {
    rig.write(id, 0, pages, cycle + 1);
    rig.write(id, pages + cycle, 1, cycle + 1);
    const std::string sum = rig.checksum(id, 0, pages + cycles);
    rig.admin().pause(id);
    const uint64_t stored = rig.admin().inspect(id).stored_bytes();
    REQUIRE(stored >= 2 * mib);
    REQUIRE(stored < 5 * mib);
    rig.admin().resume(id);
    REQUIRE(rig.admin().inspect(id).stored_bytes() == stored);
    REQUIRE(rig.checksum(id, 0, pages + cycles) == sum);
  }
  EVENTUALLY(snapshot_bytes(rig) - golden < 5 * mib);
}

TEST_CASE("A key is revoked on a full disk, and stays revoked") {
  if (::geteuid() != 0) {
    report_skip("only root can mount a small state disk");
    return;
  }
  bench::OwnDaemon daemon;
  std::filesystem::create_directory(daemon.state_dir());
  SmallDisk disk(daemon.state_dir(), 32 * mib);
  daemon.start({"--shells", "0"});
  const proto::Key revoked = daemon.connect().create_key("acme"), kept = daemon.connect().create_key("acme");
  const auto check_keys = [&] {
    CHECK_FAILS(daemon.connect().authenticate(revoked.secret()), permission_denied, "has been removed");
    CHECK_NOTHROW(daemon.connect().authenticate(kept.secret()));
  };

  disk.fill(0);
  CHECK_FAILS(daemon.connect().create_key("acme"), exhausted, "No space left");
  daemon.connect().remove_key(revoked.id());
  check_keys();
  CHECK_FAILS(daemon.connect().remove_key(revoked.id()), not_found, "no key with that ID");
  daemon.stop(SIGKILL);
  disk.make_room();
  daemon.start({"--shells", "0"});
  check_keys();

  // The next change writes the file without the key, and only then drops the mark.
  daemon.connect().create_key("other");
  CHECK_FALSE(std::filesystem::exists(cat(daemon.state_dir(), "/keys.", revoked.id(), ".gone")));
  daemon.start({"--shells", "0"});
  check_keys();
  daemon.stop(SIGTERM);
}

}  // namespace forkd::test
