#include <catch2/catch.hpp>

#include "base/file.h"
#include "base/proc_fields.h"
#include "tests/jail/fixture.h"
#include "tools/builder/boot.h"

namespace forkd::test {
namespace {

TEST_CASE("memory checksums hold under each transparent-huge-page setting") {
  // Four huge pages' worth. A stride of 500 reaches into each of them, and leaves most of each unfilled.
  constexpr uint64_t pages = 2048, stride = 500, samples = 5;
  ProbeDaemon daemon;
  daemon.start_with_probe();
  const proto::Sandbox original = daemon.connect().create("probe");
  daemon.ask(original, "fill", 0, pages, 1);
  daemon.connect().commit(original.id(), "filled");
  const std::string sampled = daemon.ask(original, "checksum", 0, samples, stride);
  const std::string whole = daemon.ask(original, "checksum", 0, pages);
  daemon.ask(original, "write", 3, samples, 2, stride);
  const std::string changed = daemon.ask(original, "checksum", 0, pages);

  const uint64_t huge_pages_before = counter_in("/proc/vmstat", "thp_file_alloc");
  for (const auto& [anonymous, shared] :
       {std::pair("always", "always"), std::pair("madvise", "within_size"), std::pair("never", "advise"),
        std::pair("always", "never"), std::pair("madvise", "deny"), std::pair("never", "force")}) {
    CAPTURE(anonymous, shared);
    const HostSetting enabled("/sys/kernel/mm/transparent_hugepage/enabled", anonymous);
    const HostSetting shmem_enabled("/sys/kernel/mm/transparent_hugepage/shmem_enabled", shared);
    // The restart empties the caches.
    daemon.start({"--prefetch", "on-demand", "--shells", "0"});
    client::Client client = daemon.connect();
    const proto::Sandbox first = client.create("filled");
    CHECK(daemon.ask(first, "checksum", 0, samples, stride) == sampled);
    daemon.ask(first, "write", 3, samples, 2, stride);
    CHECK(client.inspect(first.id()).private_memory_bytes() < 2 * mib);

    CHECK(daemon.ask(client.branch(first.id()).at(0), "checksum", 0, pages) == changed);
    CHECK(daemon.ask(first, "checksum", 0, pages) == changed);
    CHECK(daemon.ask(client.create("filled"), "checksum", 0, pages) == whole);
  }
  // Otherwise the settings did not reach the caches, and the case shows nothing.
  CHECK(counter_in("/proc/vmstat", "thp_file_alloc") > huge_pages_before);
}

TEST_CASE("what a clone copies ahead from its cache's huge pages is right, and its own") {
  // Eight huge pages' worth. Each fork writes to the first four, and its warm-up reads from all.
  constexpr uint64_t pages = 4096, written = 40, stride = 50;
  ProbeDaemon daemon;
  const HostSetting enabled("/sys/kernel/mm/transparent_hugepage/enabled", "always");
  daemon.start();
  client::Client client = daemon.connect();
  proto::BootRequest boot = builder::boot_request({.memory_bytes = guest_bytes, .disk_bytes = mib}, {});
  *boot.mutable_after_fork() = client::make_command(bench::probe_command("write", 3, written, 2, stride));
  const proto::Sandbox original = builder::boot(client, boot, builder::Kernel::for_probe({}), -1, {});
  daemon.ask(original, "fill", 0, pages, 1);
  proto::CommitRequest commit;
  commit.set_sandbox(original.id());
  commit.set_name("golden");
  commit.set_record_working_set(true);
  *commit.mutable_warm_up() = client::make_command(bench::probe_command("checksum", 0, pages));
  client.commit(commit);
  client.set_pool("golden", 0, 0);
  daemon.ask(original, "write", 3, written, 2, stride);
  const std::string expected = daemon.ask(original, "checksum", 0, pages);

  // The cache gets its huge pages in the background.
  const auto huge_bytes = [](const proto::Sandbox& sandbox) {
    return proc_field(read_file(cat("/proc/", sandbox.vmm_pid(), "/smaps_rollup")), "ShmemPmdMapped") * kib;
  };
  proto::Sandbox clone;
  REQUIRE(eventually([&] { return huge_bytes(clone = client.create("golden")) >= 8 * mib; }));
  CHECK(daemon.ask(clone, "checksum", 0, pages) == expected);
  // These pages are zero, and far from all others.
  daemon.ask(clone, "write", 4 * pages, 3, 1, pages / 4);
  CHECK(client.inspect(clone.id()).private_memory_bytes() < 2 * mib);

  daemon.ask(clone, "write", 0, pages / stride, 3, stride);
  const std::string changed = daemon.ask(clone, "checksum", 0, pages);
  client.pause(clone.id());
  client.resume(clone.id());
  CHECK(daemon.ask(clone, "checksum", 0, pages) == changed);
  CHECK(daemon.ask(client.create("golden"), "checksum", 0, pages) == expected);
}

}  // namespace
}  // namespace forkd::test
