#include "tests/linux/golden_snapshots.h"

#include <fcntl.h>
#include <sys/file.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/file.h"
#include "base/install_paths.h"
#include "bench/own_daemon.h"
#include "emulated-host/boot_files.h"
#include "tests/linux/mocks.h"
#include "tools/builder/builder.h"

namespace forkd::test {
namespace {

namespace fs = std::filesystem;

std::string stored_path(std::string_view extension) {
  return fs::path(sibling_program("forkd")).parent_path().parent_path() / cat("linux-snapshots.", extension);
}

// Changes whenever the snapshots could come out differently. forkctl stands for the builder and its default image, and
// the boot ID for this machine's processor and kernel.
std::string stamp_of_inputs() {
  std::string stamp = read_file("/proc/sys/kernel/random/boot_id");
  for (const std::string& path : {sibling_program("forkd"), sibling_program("forkd-vmm"), sibling_program("forkd-init"),
                                  sibling_program("forkctl"), sibling_program("linux-test-tool"), shared_file("kernel"),
                                  source_path("tests/linux/golden_snapshots.cc")}) {
    stamp += cat(path, " ", fs::last_write_time(path).time_since_epoch().count(), "\n");
  }
  return stamp;
}

void run_tar(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "tar");
  if (Child(arguments, {}).wait() != 0) fail(ErrorCode::internal, "tar failed on ", stored_path("tar"));
}

void commit_with_tool(client::Client& client, const std::string& base, const std::string& name) {
  const std::string id = client.create(base).id(), tool = read_file(sibling_program("linux-test-tool"));
  const proto::Command install =
      client::make_command({"sh", "-ec", "cd /usr/local/bin && cat >tool && chmod +x tool && sync"});
  client::ExecStreams streams;
  streams.in = std::string_view(tool);
  if (client.exec(id, install, streams).status() != 0) fail(ErrorCode::guest_failed, "cannot add `tool` to ", base);
  client.commit(id, name);
  client.remove(id);
}

void build_golden_snapshots(client::Client client) {
  // The cases choose their tier themselves, so no snapshot gets an automatic pool.
  builder::build_linux(client, base_golden(), "");
  client.set_pool(base_golden(), 0, 0);
  commit_with_tool(client, base_golden(), one_vcpu_golden());
  client.set_pool(one_vcpu_golden(), 0, 0);

  const Fd elf = emulated::unpack_kernel(shared_file("kernel"));
  builder::build_linux(
      client, two_vcpu_golden(), "",
      {.vcpus = 2, .kernel = cat("/proc/self/fd/", elf.get()), .modules = shared_file("kernel/modules")});
  client.set_pool(two_vcpu_golden(), 0, 0);
  commit_with_tool(client, two_vcpu_golden(), two_vcpu_golden());
}

// Returns the archive's path. Of several processes that need a new one, the first builds it and the others wait.
std::string current_archive() {
  std::string archive = stored_path("tar");
  const std::string stamp_file = stored_path("stamp"), stamp = stamp_of_inputs();
  const Fd lock = open_file(stored_path("lock"), O_RDWR | O_CREAT);
  check(::flock(lock.get(), LOCK_EX), "lock ", archive);
  if (fs::exists(archive) && fs::exists(stamp_file) && read_file(stamp_file) == stamp) return archive;

  fs::remove(stamp_file);
  bench::OwnDaemon daemon("auto");
  daemon.start();
  build_golden_snapshots(daemon.connect());
  if (daemon.stop(SIGTERM) != 0) fail(ErrorCode::internal, "the daemon did not stop cleanly. Its log:\n", daemon.log());
  // The emulated host's disk is a sparse file of up to 512 GiB.
  run_tar({"--create", "--sparse", "--file", archive, "--directory", daemon.state_dir(), "."});
  replace_file(stamp_file, stamp);
  return archive;
}

// CTest runs this first, so that no test occupies a core while it waits for the snapshots.
TEST_CASE("the golden snapshots can be built", "[.snapshots]") {
  CHECK(fs::file_size(current_archive()) > 0);
}

}  // namespace

std::string base_golden() {
  return "base";
}

std::string one_vcpu_golden() {
  return "one-vcpu";
}

std::string two_vcpu_golden() {
  return "two-vcpus";
}

void unpack_golden_snapshots(const std::string& state_dir) {
  fs::create_directory(state_dir);
  run_tar({"--extract", "--file", current_archive(), "--directory", state_dir});
}

}  // namespace forkd::test
