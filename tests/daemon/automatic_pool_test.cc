#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

// No pool ends for want of demand while a case runs.
Setup lasting_pools(std::string config = "") {
  return {.config = std::move(config), .automatic_pool_idle = "1h"};
}

void ask_twice(Client& client, const std::string& snapshot = "probe") {
  for (int round = 0; round < 2; ++round) client.remove(client.create(snapshot).id());
}

}  // namespace

TEST_CASE("An automatic pool starts with the second request, and serves the third") {
  Rig rig(lasting_pools());
  const auto tier_of_a_run = [&] {
    const Sandbox sandbox = rig.daemon.connect().create("probe");
    CHECK(rig.answers(sandbox.id()));
    return sandbox.tier();
  };
  CHECK(tier_of_a_run() != Sandbox::CLAIM);
  CHECK(rig.admin().list_pools().empty());
  tier_of_a_run();
  EVENTUALLY(rig.admin().status().automatic_parked() > 0);
  CHECK(rig.admin().list_pools().at(0).automatic());
  CHECK(tier_of_a_run() == Sandbox::CLAIM);
  EVENTUALLY(rig.admin().remove(rig.create()), rig.admin().list_pools().at(0).target() > 2);
  CHECK_THAT(rig.forkctl({"pool", "ls", "--json"}).output, Catch::Contains(R"("automatic":true)"));

  // It is not stored along with the pools that are set.
  rig.publish("other", 1, 1);
  rig.admin().set_pool("other", 0, 0);
  rig.start(lasting_pools());
  CHECK(rig.admin().list_pools().size() == 1);
}

TEST_CASE("An automatic pool ends with its demand, and leaves nothing") {
  Rig rig({.automatic_pool_idle = "1s"});
  const Footprint before = rig.baseline();
  EVENTUALLY(rig.admin().remove(rig.create()), rig.admin().status().automatic_parked() > 0);
  EVENTUALLY(rig.admin().list_pools().empty());
  rig.require_back_at(before);
}

TEST_CASE("An automatic pool is not made for what is used once") {
  Rig rig(lasting_pools());
  proto::CreateRequest batch = create_request().create();
  batch.set_count(3);
  const std::string id = rig.admin().create_many(batch).front().id();
  proto::CommitRequest draft;
  draft.set_sandbox(id);
  draft.set_draft(true);
  ask_twice(rig.admin(), rig.admin().commit(draft).id());
  for (int round = 0; round < 2; ++round) {
    rig.admin().branch(id, 2);
    rig.admin().pause(id);
    rig.admin().resume(id);
    rig.admin().commit(id, "checkpoint");
    rig.create("checkpoint");
  }
  CHECK(rig.admin().list_pools().empty());
}

TEST_CASE("An automatic pool keeps no snapshot that was replaced or removed") {
  Rig rig(lasting_pools());
  const Footprint before = rig.baseline();
  // The daemon forgets that request, so `probe` gets no pool.
  rig.start(lasting_pools());
  const std::string id = rig.create(), first = rig.admin().commit(id, "app").id();
  // A request by ID counts for the snapshot's name.
  ask_twice(rig.admin(), first);
  EVENTUALLY(rig.admin().status().automatic_parked() > 0);
  CHECK(rig.admin().list_pools().at(0).snapshot() == "app:latest");

  const std::string second = rig.admin().commit(id, "app").id();
  rig.admin().remove(id);
  CHECK(rig.admin().list_pools().empty());
  ask_twice(rig.admin(), "app");
  CHECK(rig.admin().list_pools().at(0).snapshot_id() == second);
  rig.admin().remove_snapshot("app");
  CHECK(rig.admin().list_pools().empty());
  rig.require_back_at(before);
}

TEST_CASE("An automatic pool is turned off by a size of zero, until that is removed") {
  Rig rig(lasting_pools());
  rig.admin().tag_snapshot("probe", "alias");
  ask_twice(rig.admin());
  ask_twice(rig.admin(), "alias");
  EVENTUALLY(rig.admin().status().automatic_parked() >= 2);
  CHECK(rig.forkctl({"pool", "set", "probe", "--min", "0", "--max", "0"}).status == 0);
  CHECK(rig.admin().status().parked() == 0);
  rig.start(lasting_pools());
  ask_twice(rig.admin());
  ask_twice(rig.admin(), "alias");
  REQUIRE(rig.admin().list_pools().size() == 1);
  CHECK(rig.admin().list_pools().at(0).target() == 0);
  CHECK(rig.metric("pool_requests_total{result=\"miss\"}") == 0);

  rig.admin().remove_pool("probe");
  rig.create();
  EVENTUALLY(rig.admin().status().automatic_parked() > 0);
  rig.admin().remove_pool("probe");
  CHECK(rig.admin().list_pools().empty());
}

TEST_CASE("An automatic pool shows only to its sharing group, and tenants' names make no metric labels") {
  Rig rig(lasting_pools());
  Client busy = rig.tenant("busy"), other = rig.tenant("other");
  busy.commit(busy.create("probe").id(), "secret");
  ask_twice(busy);
  ask_twice(busy, "secret");
  other.create("probe");
  CHECK(busy.list_pools().size() == 2);
  CHECK(other.list_pools().empty());
  CHECK(rig.metric("automatic_pools") == 2);
  EVENTUALLY(rig.metric("pool_parked{snapshot=\"probe:latest\"}") > 0 &&
             rig.metric("pool_parked{snapshot=\"other\"}") > 0);
  CHECK_THAT(rig.admin().metrics(), !Catch::Contains("secret"));

  for (int number = 0; number < 20; ++number) {
    busy.tag_snapshot("secret", cat("copy-", number));
    ask_twice(busy, cat("copy-", number));
  }
  CHECK(busy.list_pools().size() == 16);
}

TEST_CASE("An automatic pool's cache is no reason to refuse a request, and goes before a pool that was set") {
  Rig rig;
  rig.publish("first", 64 * pages_per_mib, 1);
  const std::string sum = rig.publish("second", 64 * pages_per_mib, 2);
  rig.start(lasting_pools("limits.memory = '120M'\nlimits.growth_reserve = 0"));
  ask_twice(rig.admin(), "first");
  rig.admin().set_pool("probe", 1);
  EVENTUALLY(rig.admin().status().automatic_parked() > 0 && rig.admin().status().cache_bytes() >= 64 * mib);
  // The host has been measured with the pools in place, and without the sandboxes.
  EVENTUALLY(rig.admin().status().private_memory_bytes() > 0 && rig.admin().status().headroom_bytes() > 100 * mib);

  const std::string id = rig.create("second");
  CHECK(rig.checksum(id, 0, 64 * pages_per_mib) == sum);
  EVENTUALLY(rig.admin().status().automatic_parked() == 0 && rig.admin().status().cache_bytes() < 100 * mib);
  CHECK(rig.admin().status().parked() == 1);
  CHECK(rig.state(id) == Sandbox::RUNNING);
  CHECK_THAT(rig.daemon.log(), !Catch::Contains("memory is short"));
}

TEST_CASE("An automatic pool stays when a request is refused that no memory could help") {
  Rig rig(lasting_pools("limits.memory = '1G'"));
  ask_twice(rig.admin());
  EVENTUALLY(rig.admin().status().automatic_parked() > 0);
  proto::CreateRequest too_many = create_request().create();
  too_many.set_count(1000);
  CHECK_THROWS_AS(rig.admin().create_many(too_many), Refusal);
  CHECK(rig.admin().status().automatic_parked() > 0);
}

TEST_CASE("An automatic pool leaves its descriptors to sandboxes") {
  Setup setup = lasting_pools();
  setup.wrapper = {"prlimit", "--nofile=200:200"};
  Rig rig(setup);
  rig.admin().commit(rig.create(), "other");
  EVENTUALLY(rig.admin().remove(rig.create("other")), rig.admin().status().automatic_parked() >= 4);
  proto::CreateRequest all = create_request().create();
  all.set_count(rig.admin().status().max_sandboxes() - 1);
  CHECK(rig.admin().create_many(all).size() == all.count());
  CHECK(rig.admin().status().parked() == 0);
}

}  // namespace forkd::test
