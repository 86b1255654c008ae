#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

proto::CreateRequest several(uint32_t count) {
  proto::CreateRequest request = create_request().create();
  request.set_count(count);
  return request;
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

}  // namespace forkd::test
