#include <list>

#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

Setup with_open_files(uint32_t limit, const std::string& on_stop = "pause") {
  return {.config = "limits.growth_reserve = 0\n",
          .flags = {"--on-stop", on_stop},
          .wrapper = {"prlimit", cat("--nofile=", limit, ":", limit)}};
}

}  // namespace

TEST_CASE("A low limit on descriptors gives a refusal, and running VMs stay healthy") {
  Rig rig(with_open_files(200));
  const uint32_t most = rig.admin().status().max_sandboxes();
  REQUIRE(most < 40);
  std::vector<std::string> ids(most);
  for (std::string& id : ids) id = rig.create();
  CHECK_REFUSED(rig.create(), "sandboxes");
  for (const std::string& id : ids) CHECK(rig.answers(id));
  CHECK(rig.daemon.connect().pause(ids.front()).state() == Sandbox::PAUSED);
}

TEST_CASE("A daemon that is full by its limit on open files loses none of its sandboxes in restarts") {
  const Setup setup = with_open_files(256, GENERATE("pause", "keep"));
  Rig rig(setup);
  std::vector<std::string> ids(rig.admin().status().max_sandboxes());
  for (std::string& id : ids) id = rig.create();
  // Each round leaves a layer that stays in use.
  constexpr uint32_t rounds = 6, pages = 32;
  std::string sum;
  for (uint32_t round = 0; round < rounds; ++round) {
    CAPTURE(round);
    for (const std::string& id : ids) rig.write(id, round * pages, pages, round + 1);
    sum = rig.checksum(ids.front(), 0, rounds * pages);
    REQUIRE(rig.daemon.stop(SIGTERM) == 0);
    rig.start(setup);
  }
  for (const std::string& id : ids) CHECK(rig.checksum(id, 0, rounds * pages) == sum);
  const auto runs = [](const Sandbox& sandbox) { return sandbox.state() == Sandbox::RUNNING; };
  CHECK(std::cmp_equal(std::ranges::count_if(rig.admin().list_sandboxes(), runs), ids.size()));
}

TEST_CASE("A daemon with too few descriptors for the sandboxes that run does not start, and ends none") {
  Rig rig({.flags = {"--on-stop", "keep"}});
  std::vector<std::string> ids(24);
  for (std::string& id : ids) id = rig.create();
  CHECK_FAILS(rig.start(with_open_files(80)), unavailable, "All sandboxes are left as they are");
  rig.start();
  for (const std::string& id : ids) CHECK(rig.answers(id));
}

TEST_CASE("Open files that belong to no VM count too") {
  Rig rig(with_open_files(400));
  const std::string id = rig.create();
  std::list<Client> idlers;
  while (rig.footprint().descriptors < 378) idlers.emplace_back(rig.daemon.socket_path()).status();
  EVENTUALLY(refusal_of([&] { rig.admin().remove(rig.create()); }) == "sandboxes");
  CHECK(rig.admin().pause(id).state() == Sandbox::PAUSED);
  idlers.clear();
  CHECK(rig.answers(rig.admin().create("probe", patient()).id()));
}

}  // namespace forkd::test
