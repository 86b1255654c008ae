#include <csignal>

#include "tests/services/fixture.h"

namespace forkd::test {

TEST_CASE_METHOD(InProcess, "A new sandbox belongs to the loop that made it, and holds its room") {
  const size_t loop = GENERATE(0, 1);
  const daemon::Created created = start_creating(loop, probe_request(2)).get();
  REQUIRE(created.sandboxes.size() == 2);
  for (const SandboxPtr& sandbox : created.sandboxes) {
    CHECK(sandbox->loop == loop);
    CHECK(events_of(sandbox) == "CREATED");
    CHECK(services.directory.find_living(sandbox->id) == sandbox);
    CHECK(answers(sandbox));
  }
  CHECK(services.gate.occupancy().held.running == 2);
}

TEST_CASE_METHOD(InProcess, "A request that does not fit makes none of its sandboxes") {
  create();
  CHECK_THROWS_AS(start_creating(0, probe_request(most_running)).get(), Refusal);
  CHECK(services.directory.count() == 1);
  CHECK(services.gate.occupancy().held.running == 1);
}

TEST_CASE_METHOD(InProcess, "A request that is no longer wanted gives its room back") {
  services.creator.close();
  CHECK_THROWS_WITH(start_creating(1, probe_request(2)).get(), "the daemon is stopping");
  CHECK(services.directory.count() == 0);
  CHECK(services.gate.occupancy().held == pool::Holding());
}

TEST_CASE_METHOD(InProcess, "One idempotency key on two loops at once makes one sandbox") {
  proto::CreateRequest request = probe_request();
  request.set_idempotency_key("once");
  auto first = start_creating(0, request), second = start_creating(1, request);
  const SandboxPtr sandbox = first.get().sandboxes.at(0);
  CHECK(second.get().sandboxes.at(0) == sandbox);
  CHECK(services.directory.count() == 1);
  CHECK(events_of(sandbox) == "CREATED");

  request.set_count(2);
  CHECK_THROWS_WITH(start_creating(0, request).get(), Catch::Contains("belongs to another request"));
}

TEST_CASE_METHOD(InProcess, "Each loop can claim what another has parked") {
  client.set_pool("probe", 2);
  for (const size_t loop : {0, 1, 1, 0}) {
    REQUIRE(eventually([&] { return services.pools.totals().vms == 2; }));
    const SandboxPtr sandbox = start_creating(loop, probe_request()).get().sandboxes.at(0);
    CHECK(sandbox->describe().tier() == proto::Sandbox::CLAIM);
    CHECK(answers(sandbox));
    // Its new loop sees it die.
    ::kill(static_cast<pid_t>(sandbox->describe().vmm_pid()), SIGKILL);
    REQUIRE(eventually([&] { return is(sandbox, Phase::ended); }));
  }
}

}  // namespace forkd::test
