#include <fcntl.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <filesystem>

#include "base/file.h"
#include "base/proc_fields.h"
#include "client/detached.h"
#include "client/files.h"
#include "tests/linux/fixture.h"
#include "tests/support/temp_dir.h"

namespace forkd::test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("file calls act as the chosen user, and a tree goes in and out") {
  const Guest guest(one_vcpu_golden());
  client::Client client = api();
  client::Files root(client.connection(), guest.id());
  client::Files nobody(client.connection(), guest.id(), "nobody");

  CHECK(root.write("secret", "root's", {.mode = 0600}).path() == "/root/secret");
  CHECK_THROWS_WITH(nobody.read("/root/secret"), Catch::Contains("Permission denied"));
  CHECK_THROWS_WITH(nobody.write("/etc/x", pattern_bytes(1, 1)), Catch::Contains("Permission denied"));
  CHECK(root.read("/proc/sys/kernel/hostname") == guest.id() + "\n");
  CHECK(nobody.make_folder("/tmp/a/b", {.make_parents = true}).owner() == "nobody");

  client::FolderWatch watch = root.watch("/tmp/a", true);
  nobody.write("/tmp/a/b/x", "x");
  CHECK(watch.next().value().path() == "b/x");
  CHECK(nobody.move("/tmp/a/b/x", "/tmp/a/y").size_bytes() == 1);
  CHECK(root.list("/tmp/a").size() == 2);
  nobody.remove("/tmp/a", true);
  while (watch.next()) {
  }
  CHECK_THROWS_WITH(root.stat("/tmp/a"), Catch::Contains("No such file"));

  const TempDir local;
  fs::create_directories(local / "tree/sub");
  replace_file(local / "tree/sub/data", pattern_bytes(2, 2));
  fs::permissions(local / "tree/sub/data", fs::perms(0751));
  fs::create_hard_link(local / "tree/sub/data", local / "tree/hard");
  fs::create_symlink("sub/data", local / "tree/soft");
  nobody.copy_in(local / "tree", "/tmp");
  CHECK(guest.shell("stat -Lc '%U %a %h' /tmp/tree/soft") == "nobody 751 2");
  root.copy_out("/tmp/tree", local / "back");
  CHECK((read_file(local / "back/soft") == pattern_bytes(2, 2)));
  CHECK(fs::is_symlink(local / "back/soft"));
  CHECK(fs::equivalent(local / "back/hard", local / "back/sub/data"));
}

TEST_CASE("a command that a branch cut off is detached in the clone alone") {
  const Guest guest(one_vcpu_golden());
  const UnreadCommand command(guest,
                              {"sh", "-c", "until test -e /tmp/go; do sleep 0.2; done; echo on; exec sleep 300"});
  const Guest clone = guest.branch();
  client::Client client = api();
  CHECK(client::list_commands(client.connection(), guest.id()).empty());
  CHECK(client::list_commands(client.connection(), clone.id()).at(0).pid() == command.pid());

  client::Files(client.connection(), clone.id()).write("/tmp/go", "");
  std::string output;
  const client::ExecStreams streams{.out = [&](std::string_view bytes) {
    output += bytes;
    client::kill_command(api().connection(), clone.id(), command.pid(), SIGTERM);
  }};
  CHECK(client::attach(client.connection(), clone.id(), command.pid(), streams).signal() == SIGTERM);
  CHECK(output == "on\n");
}

TEST_CASE("a file of 1 GiB goes in and out unchanged, and memory stays flat", "[.long]") {
  constexpr uint64_t pieces = gib / mib;
  const Guest guest(one_vcpu_golden());
  client::Client client = api();
  client::Files files(client.connection(), guest.id());
  const auto agent_peak = [&] { return proc_field(files.read("/proc/1/status"), "VmHWM") * kib; };
  const auto daemon_peak = [&] {
    const std::string metrics = client.metrics(), name = "\nforkd_daemon_peak_memory_bytes ";
    return std::stoull(metrics.substr(metrics.find(name) + name.size()));
  };
  const uint64_t agent_before = agent_peak(), daemon_before = daemon_peak();
  // A VM's private memory includes the guest's page cache, which a file of this size fills.
  const uint64_t vm_limit = client.inspect(guest.id()).memory_bytes() + 32 * mib;

  uint64_t sent = 0;
  std::string piece;
  files.write_pieces("/big", [&] { return std::string_view(piece = sent < pieces ? pattern_bytes(1, ++sent) : ""); });
  CHECK(guest.private_bytes() < vm_limit);

  uint64_t matched = 0, compared = 0;
  files.read("/big", [&](std::string_view bytes) {
    piece += bytes;
    if (piece.size() < mib) return;
    if (piece.starts_with(pattern_bytes(1, ++compared))) ++matched;
    piece.erase(0, mib);
  });
  CHECK(matched == pieces);
  CHECK((compared == pieces && piece.empty()));
  CHECK(guest.private_bytes() < vm_limit);
  CHECK(agent_peak() < agent_before + 2 * mib);
  CHECK(daemon_peak() < daemon_before + 16 * mib);
}

}  // namespace
}  // namespace forkd::test
