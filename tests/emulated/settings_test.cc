#include <sys/stat.h>

#include <catch2/catch.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"
#include "emulated-host/boot_files.h"
#include "emulated-host/job.h"
#include "emulated-host/state_folder.h"
#include "emulated-host/tsc_rate.h"
#include "tests/support/temp_dir.h"

namespace forkd::emulated {
namespace {

TEST_CASE("a job survives encoding, with empty and awkward arguments") {
  const Job job{.arguments = {"sh", "", "a b\n\"c\"", "\xff"},
                .environment = {"FORKD_X=a=b"},
                .working_folder = "/tmp/a b",
                .is_daemon = GENERATE(true, false)};
  const std::string bytes = encode_job(job);
  CHECK(decode_job(bytes) == job);
  CHECK_THROWS_AS(decode_job(bytes.substr(0, bytes.size() - 1)), Error);
}

TEST_CASE("the TSC rate of earlier boots is kept unless the machine has changed") {
  CHECK(choose_tsc_khz(2'600'000, std::nullopt) == 2'600'000);
  CHECK(choose_tsc_khz(2'600'000, 2'599'900) == 2'599'900);
  CHECK(choose_tsc_khz(2'600'000, 2'500'000) == 2'600'000);
  CHECK(choose_tsc_khz(2'600'000, 0) == 2'600'000);
}

TEST_CASE("a state folder has a sparse disk and one user at a time") {
  const test::TempDir folder;
  std::optional<StateFolder> first(folder / "state");
  struct stat disk{};
  REQUIRE(::stat(first->disk_path().c_str(), &disk) == 0);
  CHECK(static_cast<uint64_t>(disk.st_size) >= gib);
  CHECK(static_cast<uint64_t>(disk.st_blocks) * 512 < 16 * mib);
  CHECK_THROWS_WITH(StateFolder(folder / "state"), Catch::Contains("another forkd is using"));

  const uint32_t khz = first->tsc_khz();
  first.reset();
  CHECK(StateFolder(folder / "state").tsc_khz() == khz);
}

TEST_CASE("a missing or damaged kernel is reported with its cure") {
  const test::TempDir folder;
  CHECK_THROWS_WITH(unpack_kernel(folder.path()), Catch::Contains("tools/build"));
  replace_file(folder / "vmlinuz", std::string(GENERATE(10, 100'000), GENERATE('\0', '\xff')));
  CHECK_THROWS_WITH(unpack_kernel(folder.path()), Catch::Contains("tools/fetch-kernel"));
}

}  // namespace
}  // namespace forkd::emulated
