#include "base/install_paths.h"
#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

std::vector<std::string> self_test_command(const bench::OwnDaemon& daemon, std::vector<std::string> flags) {
  flags.insert(flags.begin(), {sibling_program("forkctl"), "--socket", daemon.socket_path(), "doctor", "--self-test"});
  return flags;
}

size_t occurrences(const std::string& text, const std::string& part) {
  size_t count = 0;
  for (size_t place = text.find(part); place != std::string::npos; place = text.find(part, place + 1)) ++count;
  return count;
}

constexpr size_t probe_checks = 9, linux_checks = 7;

}  // namespace

TEST_CASE("The self-test passes, and leaves nothing, also when it is killed") {
  Rig rig;
  // The file that holds the pools' settings stays once there has been one.
  rig.admin().set_pool("probe", 1);
  rig.admin().remove_pool("probe");
  const Footprint before = rig.baseline();
  rig.admin().set_pool("probe", 1);
  EVENTUALLY(rig.admin().status().parked() == 1);
  const std::vector<pid_t> with_pool = rig.processes();

  const ProgramResult result = run_program(self_test_command(rig.daemon, {"--no-linux"}));
  CAPTURE(result.output);
  CHECK(result.status == 0);
  CHECK(occurrences(result.output, "ok       ") == probe_checks);
  CHECK(occurrences(result.output, "skipped  linux") == linux_checks);
  EVENTUALLY(rig.processes() == with_pool);
  CHECK(rig.admin().list_pools().size() == 1);
  rig.admin().remove_pool("probe");
  {
    const Fd output = make_memory_file("output");
    const Child killed(self_test_command(rig.daemon, {"--no-linux"}), {.descriptors = {{output.get(), 1}}});
    EVENTUALLY(!rig.admin().list_sandboxes({{"forkctl", "self-test"}}).empty());
  }
  rig.require_back_at(before);
}

TEST_CASE("The self-test says which checks fail or are skipped, and exits with 1") {
  Rig rig({.config = "default_quota.memory = '2G'"});
  std::vector<std::string> command = self_test_command(rig.daemon, {"--json", "--snapshot", "probe"});
  command.insert(command.begin(), {"env", "FORKD_API_KEY=" + rig.admin().create_key("acme").secret()});
  const ProgramResult result = run_program(command);
  CHECK(result.status == 1);
  CHECK_THAT(result.output, Catch::StartsWith(R"({"ok":false,"checks":[{"name":"fork","status":"ok")") &&
                                Catch::Contains(R"("memory above 3 GiB","status":"failure")") &&
                                Catch::Contains(R"("pool","status":"skipped")") &&
                                Catch::Contains(R"("failure","detail":"probe is not of Linux")"));
  CHECK(rig.admin().list_sandboxes().empty());
}

TEST_CASE("The self-test passes with Linux, and finds the faults of a snapshot that has some", "[.long][self-test]") {
  bench::OwnDaemon daemon("auto");
  daemon.start();
  Client admin = daemon.connect();
  // It can take longer than run_program() waits.
  const auto self_test = [&](const std::vector<std::string>& flags) {
    const Fd output = make_memory_file("output");
    const int status = Child(self_test_command(daemon, flags), {.descriptors = {{output.get(), 1}}}).wait();
    return ProgramResult{status, read_file(cat("/proc/self/fd/", output.get()))};
  };
  const ProgramResult sound = self_test({});
  CAPTURE(sound.output);
  CHECK(sound.status == 0);
  CHECK(occurrences(sound.output, "ok       ") == probe_checks + linux_checks);
  CHECK(admin.list_snapshots().empty());

  const std::string id = builder::boot_linux(admin, "").id();
  const char* spoil = R"(echo 'BUG: planted' >/dev/kmsg; rm /usr/bin/python3; cd /usr/local/bin
                         printf '#!/bin/sh\necho 1\n' | tee date >head; chmod +x date head)";
  REQUIRE(admin.run(id, {"sh", "-ec", spoil}).status == 0);
  admin.commit(id, "spoilt");
  admin.remove(id);
  const ProgramResult spoilt = self_test({"--snapshot", "spoilt"});
  CHECK(spoilt.status == 1);
  CHECK_THAT(spoilt.output, Catch::Contains("failure  linux identity: the clones' first random bytes should differ") &&
                                Catch::Contains("failure  linux wall clock") && Catch::Contains("BUG: planted") &&
                                Catch::Contains("skipped  linux vector registers: the image lacks python3") &&
                                Catch::Contains("ok       linux disks"));
  CHECK(admin.list_sandboxes().empty());
}

}  // namespace forkd::test
