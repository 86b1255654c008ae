#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

Setup memory_limit(std::string_view memory, std::string_view idle_after) {
  return {.config = cat("limits.memory = '", memory, "'\nlimits.idle_after = '", idle_after, "'\n",
                        "limits.host_reserve = '64M'\nlimits.growth_reserve = 0\n"),
          .flags = {"--on-stop", "keep"}};
}

}  // namespace

TEST_CASE("A shortage costs spares first, then pauses an idle sandbox, which resumes on use") {
  Rig rig(memory_limit("96M", "200ms"));
  rig.publish("unused", 32 * pages_per_mib, 1);
  const std::string reader = rig.create("unused");
  rig.checksum(reader, 0, 32 * pages_per_mib);
  rig.admin().remove(reader);
  CHECK(rig.admin().status().cache_bytes() >= 32 * mib);
  rig.admin().set_pool("probe", 2);

  const std::string id = rig.create();
  rig.write(id, 0, 70 * pages_per_mib, 2);
  const std::string sum = rig.checksum(id, 0, pages_per_mib);
  EVENTUALLY(rig.admin().status().cache_bytes() < 16 * mib);
  CHECK(rig.state(id) == Sandbox::RUNNING);

  EVENTUALLY(rig.admin().status().parked() == 2);
  const uint64_t listener = rig.admin().listen_to_events();
  const std::string other = rig.create();
  rig.write(other, 0, 35 * pages_per_mib, 3);
  CHECK(rig.admin().next_event(listener).kind() == proto::Event::CREATED);
  const proto::Event event = rig.admin().next_event(listener);
  CHECK(event.kind() == proto::Event::PAUSED);
  CHECK(event.sandbox().id() == id);
  CHECK(event.sandbox().cause() == Sandbox::MEMORY);
  const std::string log = rig.daemon.log();
  CHECK(log.find("of parked VMs") < log.find("paused the idle sandbox"));

  rig.admin().remove(other);
  EVENTUALLY(rig.admin().status().headroom_bytes() > 80 * mib);
  CHECK(rig.checksum(id, 0, pages_per_mib) == sum);
}

TEST_CASE("With nothing idle, a severe shortage pauses the largest sandbox alone") {
  Rig rig(memory_limit("1G", "1h"));
  const std::string modest = rig.create();
  rig.write(modest, 0, 12 * pages_per_mib, 3);
  // Most of the hog's memory is its cache, which stays behind when it goes, and would by itself be a severe shortage.
  rig.publish("large", 64 * pages_per_mib, 1);
  const std::string hog = rig.create("large");
  rig.write(hog, 64 * pages_per_mib, 8 * pages_per_mib, 2);
  const std::string sum = rig.checksum(hog, 0, 72 * pages_per_mib);
  rig.start(memory_limit("16M", "1h"));
  EVENTUALLY(rig.state(hog) == Sandbox::PAUSED);
  CHECK(rig.admin().inspect(hog).cause() == Sandbox::MEMORY);
  EVENTUALLY(rig.admin().status().cache_bytes() < 16 * mib);
  CHECK(rig.state(modest) == Sandbox::RUNNING);

  rig.start(memory_limit("1G", "1h"));
  CHECK(rig.checksum(hog, 0, 72 * pages_per_mib) == sum);
}

}  // namespace forkd::test
