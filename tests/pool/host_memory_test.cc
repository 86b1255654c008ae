#include <catch2/catch.hpp>

#include "base/file.h"
#include "base/memory_gauge.h"
#include "tests/support/temp_dir.h"

namespace forkd {
namespace {

TEST_CASE("a cgroup's limit lowers the memory, also when it is set later, and its cached files count as available") {
  const test::TempDir group;
  const bool version_1 = GENERATE(false, true);
  if (version_1) {
    replace_file(group / "memory.usage_in_bytes", "300\n");
    replace_file(group / "memory.stat", "rss 9\ninactive_file 7\ntotal_inactive_file 30\ntotal_active_file 20\n");
    replace_file(group / "memory.limit_in_bytes", "9223372036854771712\n");
  } else {
    replace_file(group / "memory.current", "300\n");
    replace_file(group / "memory.stat", "anon 100\nfile 200\nshmem 150\ninactive_file 30\nactive_file 20\n");
    for (const char* name : {"memory.max", "memory.high"}) replace_file(group / name, "max\n");
  }
  const MemoryGauge gauge({group / "missing", group.path()});
  CHECK(gauge.read().total_bytes == MemoryGauge({}).read().total_bytes);

  write_file(group / (version_1 ? "memory.limit_in_bytes" : "memory.max"), "500\n");
  CHECK(gauge.read().total_bytes == 500);
  CHECK(gauge.read().available_bytes == 250);

  write_file(group / (version_1 ? "memory.limit_in_bytes" : "memory.high"), "200\n");
  CHECK(gauge.read().total_bytes == 200);
  CHECK(gauge.read().available_bytes == 0);
}

}  // namespace
}  // namespace forkd
