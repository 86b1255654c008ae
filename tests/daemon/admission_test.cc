#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

proto::CreateRequest several(uint32_t count) {
  proto::CreateRequest request = create_request().create();
  request.set_count(count);
  return request;
}

Setup memory_limit(std::string_view memory, std::string_view idle_after) {
  return {.config = cat("limits.memory = '", memory, "'\nlimits.idle_after = '", idle_after, "'\n",
                        "limits.host_reserve = '64M'\nlimits.growth_reserve = 0\n"),
          .flags = {"--on-stop", "keep"}};
}

}  // namespace

TEST_CASE("A refusal names the host's resource") {
  Rig rig;
  const auto refusal_under = [&](const std::string& config) {
    rig.start({.config = config});
    return refusal_of([&] { rig.create(); });
  };
  CHECK(refusal_under("limits.memory = '64M'\nlimits.memory_overcommit = 1") == "memory_overcommit for good");
  CHECK(refusal_under("limits.memory = '64M'\nlimits.growth_reserve = 1") == "memory");
  CHECK(refusal_under("limits.disk_reserve = '1000000G'") == "disk");
  CHECK(rig.metric("refusals_total{resource=\"disk\"}") == 1);

  rig.start({.config = "limits.sandboxes = 3"});
  CHECK_REFUSED(rig.admin().create_many(several(4)), "sandboxes for good");
  const std::string id = rig.admin().create_many(several(2)).front().id();
  CHECK_REFUSED(rig.admin().create_many(several(2)), "sandboxes");
  CHECK_REFUSED(rig.admin().branch(id, 2), "sandboxes");
  CHECK(rig.admin().list_sandboxes().size() == 2);
}

TEST_CASE("A request waits for room until it gets some, its wait ends or it is cancelled") {
  Rig rig({.config = "limits.sandboxes = 1"});
  const std::string holder = rig.create();
  proto::SandboxOptions brief;
  brief.set_wait_ms(100);
  const auto start = std::chrono::steady_clock::now();
  CHECK_REFUSED(rig.admin().create("probe", brief), "sandboxes");
  CHECK(std::chrono::steady_clock::now() - start >= 100ms);

  const uint64_t cancelled = rig.admin().connection().start(create_request(patient()));
  const uint64_t waiting = rig.admin().connection().start(create_request(patient()));
  EVENTUALLY(rig.admin().status().queued() == 2);
  rig.admin().connection().abandon(cancelled);
  EVENTUALLY(rig.admin().status().queued() == 1);
  rig.admin().pause(holder);
  CHECK(rig.answers(outcome(rig.admin(), waiting).sandbox().id()));
  CHECK_REFUSED(rig.admin().resume(holder), "sandboxes");
}

TEST_CASE("A flood neither starves a quiet tenant nor disturbs admitted sandboxes") {
  Rig rig({.config = "limits.sandboxes = 4\nlimits.queue = 4"});
  Client flooder = rig.tenant("flooder"), quiet = rig.tenant("quiet");
  const std::vector<Sandbox> admitted = flooder.create_many(several(4));
  std::vector<uint64_t> flood(20);
  for (uint64_t& call : flood) call = flooder.connection().start(create_request(patient()));
  for (size_t index = 4; index < flood.size(); ++index) CHECK_REFUSED(outcome(flooder, flood[index]), "queue");

  const uint64_t call = quiet.connection().start(create_request(patient()));
  CHECK_REFUSED(outcome(flooder, flood[3]), "queue");
  CHECK(rig.admin().status().queued() == 4);
  for (const Sandbox& sandbox : admitted) CHECK(rig.answers(sandbox.id()));
  flooder.remove(admitted[0].id());
  CHECK(outcome(quiet, call).sandbox().tenant() == "quiet");
  flooder.remove(admitted[1].id());
  CHECK(outcome(flooder, flood[0]).sandbox().tenant() == "flooder");
}

TEST_CASE("Commits that wait for their sandbox take no room from others") {
  Rig rig({.config = "limits.sandboxes = 3"});
  Client busy = rig.tenant("busy");
  proto::Request commit = commit_request(busy.create("probe").id(), "golden");
  commit.mutable_commit()->set_record_working_set(true);
  std::vector<uint64_t> calls(8);
  for (uint64_t& call : calls) call = busy.connection().start(commit);
  for (const uint64_t call : calls) {
    outcome(busy, call);
    rig.admin().remove(rig.create());
  }
  CHECK(rig.admin().list_sandboxes().size() == 1);
}

TEST_CASE("Each quota refuses its tenant alone") {
  Rig rig({.config = R"(default_quota.sandboxes = 2
                        tenants.small.memory = "128M"
                        tenants.frugal.disk = "2M"
                        tenants.slow.creations_per_second = 0.001)"});
  Client counted = rig.tenant("counted");
  counted.pause(counted.create_many(several(2)).front().id());
  CHECK_REFUSED(counted.create("probe"), "tenant_sandboxes");

  Client small = rig.tenant("small");
  const std::string first = small.create("probe").id();
  CHECK_REFUSED(small.create("probe"), "tenant_memory");
  small.pause(first);
  const std::string second = small.create("probe").id();
  CHECK_REFUSED(small.resume(first), "tenant_memory");
  small.remove(second);
  small.resume(first);

  Client frugal = rig.tenant("frugal");
  const std::string writer = frugal.create("probe").id();
  frugal.commit(writer, "little");
  rig.write(writer, 0, 4 * pages_per_mib, 1);
  CHECK_REFUSED(frugal.commit(writer, "much"), "tenant_disk");
  CHECK_REFUSED(frugal.pause(writer), "tenant_disk");
  CHECK_FAILS(frugal.inspect_snapshot("much"), not_found, "much");
  CHECK(rig.answers(writer));

  Client slow = rig.tenant("slow");
  slow.create("probe");
  CHECK_REFUSED(slow.create("probe"), "tenant_rate");
  CHECK(rig.admin().create_many(several(3)).size() == 3);
}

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

TEST_CASE("With nothing idle, a severe shortage kills the largest sandbox alone") {
  Rig rig(memory_limit("1G", "1h"));
  const std::string modest = rig.create();
  // The hog's cache stays behind when it dies, and would by itself count as a severe shortage.
  rig.publish("large", 64 * pages_per_mib, 1);
  const std::string hog = rig.create("large");
  rig.checksum(hog, 0, 64 * pages_per_mib);
  rig.write(hog, 0, 8 * pages_per_mib, 2);
  rig.start(memory_limit("16M", "1h"));
  EVENTUALLY(rig.state(hog) == Sandbox::ENDED);
  CHECK(rig.admin().inspect(hog).cause() == Sandbox::MEMORY);
  EVENTUALLY(rig.admin().status().cache_bytes() < 16 * mib);
  CHECK(rig.answers(modest));
}

TEST_CASE("A low limit on descriptors gives a refusal, and running VMs stay healthy") {
  Rig rig({.wrapper = {"prlimit", "--nofile=200:200"}});
  const uint32_t most = rig.admin().status().max_sandboxes();
  REQUIRE(most < 40);
  std::vector<std::string> ids(most);
  for (std::string& id : ids) id = rig.create();
  CHECK_REFUSED(rig.create(), "sandboxes");
  for (const std::string& id : ids) CHECK(rig.answers(id));
  CHECK(rig.daemon.connect().pause(ids.front()).state() == Sandbox::PAUSED);
}

}  // namespace forkd::test
