#include <random>

#include "tests/daemon/rig.h"

namespace forkd::test {

TEST_CASE("Each tier gives a guest that answers under an identity of its own") {
  Rig rig;
  const auto check_tier = [&](Sandbox::Tier tier) {
    const Sandbox sandbox = rig.admin().create("probe");
    CHECK(sandbox.tier() == tier);
    CHECK_THAT(rig.admin().run(sandbox.id(), {"identity"}).out, Catch::StartsWith(sandbox.id()));
  };
  check_tier(Sandbox::SCRATCH);
  rig.start({.flags = {"--shells", "2"}});
  rig.create();
  EVENTUALLY(rig.admin().status().shells() == 2);
  check_tier(Sandbox::FORK);
  rig.admin().set_pool("probe", 1);
  EVENTUALLY(rig.admin().status().parked() == 1);
  check_tier(Sandbox::CLAIM);
}

TEST_CASE("Clones do not see each other's writes") {
  Rig rig;
  const std::string golden = rig.publish("data", 64, 1);
  std::map<std::string, std::string> ids_by_sum;
  for (uint32_t seed = 2; seed < 10; ++seed) {
    const std::string id = rig.create("data");
    CHECK(rig.checksum(id, 0, 64) == golden);
    rig.write(id, 16, 32, seed);
    ids_by_sum[rig.checksum(id, 0, 64)] = id;
  }
  CHECK(ids_by_sum.size() == 8);
  for (const auto& [sum, id] : ids_by_sum) CHECK(rig.checksum(id, 0, 64) == sum);
}

TEST_CASE("A 5 GiB guest's memory holds through three generations") {
  Rig rig;
  builder::build_probe(rig.admin(), "big", {.memory_bytes = 5 * gib});
  std::string id = rig.create("big");
  constexpr uint32_t span = 128, first_above_hole = (3 * 1024 - 2) * pages_per_mib;
  const uint32_t pages = std::stoul(rig.admin().run(id, {"pages"}).out);
  const std::array<uint32_t, 4> places{0, first_above_hole - span / 2, first_above_hole + 1024 * pages_per_mib,
                                       pages - span};
  const auto sums = [&] {
    std::string all;
    for (const uint32_t place : places) all += rig.checksum(id, place, span);
    return all;
  };
  for (uint32_t generation = 1; generation <= 3; ++generation) {
    const std::string inherited = sums();
    for (const uint32_t place : places) rig.write(id, place + generation * 16, span - generation * 32, generation);
    const std::string expected = sums();
    CHECK(expected != inherited);
    rig.admin().commit(id, "big");
    rig.start();
    id = rig.create("big");
    CHECK(sums() == expected);
  }
}

TEST_CASE("A guest of 16 vCPUs and 32 GiB starts") {
  Rig rig({.config = "limits.growth_reserve = 0\nlimits.memory_overcommit = 1000"});
  builder::build_probe(rig.admin(), "largest", {.vcpus = 16, .memory_bytes = 32 * gib});
  const Sandbox sandbox = rig.admin().create("largest");
  CHECK(sandbox.vcpus() == 16);
  const uint32_t last = std::stoul(rig.admin().run(sandbox.id(), {"pages"}).out) - 1;
  CHECK(last + 1 == (32 * 1024 - 2) * pages_per_mib);
  const std::string blank = rig.checksum(sandbox.id(), last, 1);
  rig.write(sandbox.id(), last, 1, 1);
  CHECK(rig.checksum(sandbox.id(), last, 1) != blank);
}

TEST_CASE("Branches, commits and pauses keep memory, also across a restart") {
  const Setup setup{.flags = GENERATE(std::vector<std::string>{}, std::vector<std::string>{"--no-io-uring"},
                                      std::vector<std::string>{"--prefetch", "eager"})};
  Rig rig(setup);
  const std::string parent = rig.create();
  rig.write(parent, 0, 512, 1);
  const std::string first = rig.checksum(parent, 0, 512);
  const auto branches = rig.admin().branch(parent, 3);
  rig.admin().commit(parent, "saved");
  rig.write(parent, 100, 100, 2);
  const std::string second = rig.checksum(parent, 0, 512);
  REQUIRE(branches.size() == 3);
  for (const Sandbox& branch : branches) CHECK(rig.checksum(branch.id(), 0, 512) == first);

  CHECK(rig.admin().pause(parent).state() == Sandbox::PAUSED);
  rig.admin().pause(branches[0].id());
  EVENTUALLY(rig.vms().size() == 2);
  rig.start(setup);
  CHECK_FAILS(rig.answers(parent), conflict, "is paused");
  rig.admin().resume(parent);
  rig.admin().resume(branches[0].id());
  CHECK(rig.checksum(parent, 0, 512) == second);
  CHECK(rig.checksum(branches[0].id(), 0, 512) == first);
  CHECK(rig.checksum(rig.create("saved"), 0, 512) == first);
}

TEST_CASE("Clones outlive the replacement and removal of their snapshot") {
  const Setup setup{.flags = {"--prefetch", "on-demand"}};
  Rig rig(setup);
  const std::string old_sum = rig.publish("golden", 2048, 1);
  rig.start(setup);
  const std::string running = rig.create("golden"), paused = rig.create("golden");
  rig.admin().pause(paused);
  const std::string new_sum = rig.publish("golden", 2048, 2), newer = rig.create("golden");
  rig.admin().remove_snapshot("golden");
  rig.admin().remove_snapshot("probe");
  rig.admin().collect_garbage();
  CHECK_FAILS(rig.create("golden"), not_found, "golden");
  rig.admin().resume(paused);
  CHECK(rig.checksum(running, 0, 2048) == old_sum);
  CHECK(rig.checksum(paused, 0, 2048) == old_sum);
  CHECK(rig.checksum(newer, 0, 2048) == new_sum);
}

TEST_CASE("Calls that race on one sandbox all end, and leave nothing behind") {
  Rig rig({.config = "limits.sandboxes = 1"});
  const Footprint before = rig.baseline();
  for (uint32_t seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const std::string id = rig.create();
    std::vector<proto::Request> kinds(6);
    kinds[0].mutable_pause()->set_id(id);
    kinds[1].mutable_resume()->set_id(id);
    kinds[2] = commit_request(id, "raced");
    kinds[3] = exec_request(id, {"ping"});
    kinds[4].mutable_logs()->set_id(id);
    *kinds[5].mutable_update() = new_ttl(id, 3ms);
    kinds[5].mutable_update()->set_on_timeout(seed % 4 == 0 ? proto::ON_TIMEOUT_REMOVE : proto::ON_TIMEOUT_PAUSE);
    std::vector<uint64_t> calls;
    for (int step = 0; step < 10; ++step) {
      calls.push_back(rig.admin().connection().start(kinds[random() % kinds.size()]));
      std::this_thread::sleep_for(random() % 3000 * 1us);
    }
    rig.admin().remove(id);
    for (const uint64_t call : calls) {
      const proto::Reply reply = last_reply(rig.admin(), call);
      CAPTURE(reply.error().message());
      const std::set allowed{proto::Error::NOT_FOUND, proto::Error::CONFLICT, proto::Error::CANCELLED};
      CHECK((!reply.has_error() || allowed.contains(reply.error().code())));
    }
    CHECK(rig.state(id) == Sandbox::ENDED);
  }
  rig.admin().tag_snapshot("probe", "raced");
  rig.admin().remove_snapshot("raced");
  rig.require_back_at(before);
  rig.start();
  CHECK(rig.admin().list_sandboxes().empty());
}

TEST_CASE("A TTL ends in removal or a pause, unless it is extended") {
  Rig rig;
  const std::string extended = rig.admin().create("probe", expiring(2s)).id();
  rig.admin().update(new_ttl(extended, 1h));
  const std::string removed = rig.admin().create("probe", expiring(2s)).id();
  const std::string paused = rig.admin().create("probe", expiring(100ms, proto::ON_TIMEOUT_PAUSE)).id();
  EVENTUALLY(rig.state(removed) == Sandbox::ENDED && rig.state(paused) == Sandbox::PAUSED);
  CHECK(rig.admin().inspect(removed).cause() == Sandbox::TIMEOUT);
  CHECK_FAILS(rig.answers(removed), not_found, "its time ran out");
  CHECK(rig.answers(extended));

  rig.admin().update(new_ttl(paused, 0ms));
  CHECK(rig.admin().resume(paused).expires_unix_ns() == 0);
  rig.admin().pause(extended);
  rig.admin().update(new_ttl(extended, 500ms));
  rig.start();
  EVENTUALLY(rig.admin().list_sandboxes().empty());
}

TEST_CASE("A long commit does not defeat the extension of a TTL") {
  Rig rig;
  const auto action = GENERATE(proto::ON_TIMEOUT_REMOVE, proto::ON_TIMEOUT_PAUSE);
  const Sandbox sandbox = rig.admin().create("probe", expiring(1h, action));
  const auto vmm = static_cast<pid_t>(sandbox.vmm_pid());
  rig.admin().update(new_ttl(sandbox.id(), 1s));
  send_signal(vmm, SIGSTOP);
  const uint64_t commit = rig.admin().connection().start(commit_request(sandbox.id(), "slow"));
  // A pause waits for the commit, so until then even an overdue extension can prevent it.
  if (action == proto::ON_TIMEOUT_PAUSE) std::this_thread::sleep_for(1100ms);
  proto::Request extension;
  *extension.mutable_update() = new_ttl(sandbox.id(), 1h);
  const uint64_t update = rig.admin().connection().start(extension);
  std::this_thread::sleep_for(action == proto::ON_TIMEOUT_PAUSE ? 100ms : 1100ms);
  REQUIRE(rig.state(sandbox.id()) == Sandbox::RUNNING);
  send_signal(vmm, SIGCONT);
  outcome(rig.admin(), commit);
  outcome(rig.admin(), update);
  CHECK(rig.answers(sandbox.id()));
}

TEST_CASE("A sandbox that is tied to its connection ends with it, running or paused") {
  Rig rig;
  const Footprint before = rig.baseline();
  proto::SandboxOptions tied;
  tied.set_remove_on_disconnect(true);
  std::optional client(rig.daemon.connect());
  const std::string running = client->create("probe", tied).id(), paused = client->create("probe", tied).id();
  const std::string untied = client->create("probe").id();
  client->pause(paused);
  client.reset();
  EVENTUALLY(rig.admin().list_sandboxes().size() == 1);
  CHECK(rig.admin().inspect(running).cause() == Sandbox::DISCONNECT);
  CHECK(rig.admin().inspect(paused).cause() == Sandbox::DISCONNECT);
  CHECK(rig.answers(untied));
  rig.admin().remove(untied);
  rig.require_back_at(before);
}

TEST_CASE("A sandbox shows its allowlist from its first reply on, and after an update and a restart") {
  Rig rig({.flags = {"--on-stop", "keep"}});
  proto::SandboxOptions options;
  options.add_allow("a.test");
  const auto rules_of = [](const Sandbox& sandbox) {
    return std::vector(sandbox.allow().begin(), sandbox.allow().end());
  };
  const Sandbox made = rig.admin().create("probe", options);
  CHECK(rules_of(made) == std::vector<std::string>{"a.test"});
  proto::UpdateRequest update;
  update.set_sandbox(made.id());
  update.mutable_allow()->add_rules("b.test");
  CHECK(rules_of(rig.admin().update(update)) == std::vector<std::string>{"b.test"});
  rig.start();
  CHECK(rules_of(rig.admin().inspect(made.id())) == std::vector<std::string>{"b.test"});
}

TEST_CASE("Events tell a sandbox's life in order") {
  Rig rig;
  const uint64_t listener = rig.admin().listen_to_events();
  const std::string id = rig.create();
  rig.admin().update(new_ttl(id, 1h));
  rig.admin().pause(id);
  rig.admin().resume(id);
  rig.admin().remove(id);
  using proto::Event;
  for (const auto kind : {Event::CREATED, Event::UPDATED, Event::PAUSED, Event::RESUMED, Event::ENDED}) {
    const Event event = rig.admin().next_event(listener);
    CHECK(event.kind() == kind);
    CHECK(event.sandbox().id() == id);
  }
  CHECK(rig.admin().inspect(id).cause() == Sandbox::REQUEST);
  CHECK_FAILS(rig.admin().remove(id), not_found, "it was removed");
}

}  // namespace forkd::test
