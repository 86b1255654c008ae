#include "client/volumes.h"
#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

proto::SandboxOptions with_volume(const std::string& name) {
  proto::SandboxOptions options;
  options.add_volumes()->set_name(name);
  options.mutable_volumes(0)->set_path("/work");
  return options;
}

}  // namespace

TEST_CASE("A guest that does not answer is paused and resumed all the same") {
  Rig rig;
  const std::string id = rig.create();
  const uint64_t spin = rig.hang(id);
  CHECK(rig.admin().pause(id).state() == Sandbox::PAUSED);
  CHECK_FAILS(outcome(rig.admin(), spin), conflict, "was paused");
  const Sandbox resumed = rig.admin().resume(id);
  REQUIRE(resumed.state() == Sandbox::RUNNING);
  // It spins on.
  const auto before = cpu_time(static_cast<pid_t>(resumed.vmm_pid()));
  EVENTUALLY(cpu_time(static_cast<pid_t>(resumed.vmm_pid())) > before + 50ms);
}

TEST_CASE("A stop pauses guests that do not answer, and cuts short the commits that wait for them") {
  Rig rig({.flags = {"--on-stop", "pause"}});
  const std::string id = rig.create();
  rig.hang(id);
  const uint64_t first = rig.admin().connection().start(commit_request(id, "never"));
  const uint64_t second = rig.admin().connection().start(commit_request(id, "never"));
  rig.admin().status();
  send_signal(rig.daemon.pid(), SIGTERM);
  for (const uint64_t commit : {first, second})
    CHECK_FAILS(outcome(rig.admin(), commit), unavailable, "daemon stopped");
  // Signal 0 only waits.
  CHECK(rig.daemon.stop(0) == 0);
  EVENTUALLY(rig.processes().empty());
  rig.start();
  CHECK(rig.state(id) == Sandbox::PAUSED);
}

TEST_CASE("A stop finishes a removal that waits for its guest") {
  Rig rig({.flags = {"--on-stop", GENERATE("pause", "keep")}});
  client::create_volume(rig.admin().connection(), "work", 16 * mib);
  const Sandbox sandbox = rig.admin().create("probe", with_volume("work"));
  send_signal(static_cast<pid_t>(sandbox.vmm_pid()), SIGSTOP);
  proto::Request removal;
  removal.mutable_remove()->set_id(sandbox.id());
  rig.admin().connection().start(removal);
  rig.admin().status();
  send_signal(rig.daemon.pid(), SIGTERM);
  EVENTUALLY(rig.daemon.log().find("stopping") != std::string::npos);
  send_signal(static_cast<pid_t>(sandbox.vmm_pid()), SIGCONT);
  CHECK(rig.daemon.stop(0) == 0);
  rig.start();
  CHECK(rig.admin().list_sandboxes().empty());
}

TEST_CASE("A guest that was paused before it had written out its volumes gets to do so when it is removed") {
  const auto with_memory = [](std::string_view memory) {
    return Setup{.config = cat("limits.host_reserve = '2M'\nlimits.memory = '", memory, "'"),
                 .flags = {"--on-stop", "keep"}};
  };
  Rig rig(with_memory("1G"));
  client::create_volume(rig.admin().connection(), "work", 16 * mib);
  const std::string id = rig.admin().create("probe", with_volume("work")).id();
  rig.write(id, 0, 8 * pages_per_mib, 1);
  const bool in_a_hurry = GENERATE(true, false);
  if (in_a_hurry) {
    rig.start(with_memory("4M"));
    EVENTUALLY(rig.state(id) == Sandbox::PAUSED);
  } else {
    rig.admin().pause(id);
  }

  rig.start(with_memory("1G"));
  const uint64_t listener = rig.admin().listen_to_events();
  rig.admin().remove(id);
  if (in_a_hurry) CHECK(rig.admin().next_event(listener).kind() == proto::Event::RESUMED);
  const proto::Event end = rig.admin().next_event(listener);
  CHECK(end.kind() == proto::Event::ENDED);
  CHECK(end.sandbox().end_reason() == "it was removed");
}

}  // namespace forkd::test
