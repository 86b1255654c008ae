#include <catch2/catch.hpp>

#include "base/file.h"
#include "tests/jail/fixture.h"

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

}  // namespace
}  // namespace forkd::test
