#include "tests/daemon/rig.h"

namespace forkd::test {
namespace {

proto::Pool only_pool(Rig& rig) {
  return rig.admin().list_pools().at(0);
}

}  // namespace

TEST_CASE("An empty pool falls through to a fork") {
  Rig rig;
  rig.admin().set_pool("probe", 2);
  EVENTUALLY(only_pool(rig).parked() == 2);
  proto::CreateRequest request = create_request().create();
  request.set_count(12);
  std::map<Sandbox::Tier, int> tiers;
  for (const Sandbox& sandbox : rig.admin().create_many(request)) {
    CHECK(rig.answers(sandbox.id()));
    ++tiers[sandbox.tier()];
  }
  CHECK(tiers[Sandbox::CLAIM] >= 2);
  CHECK(tiers[Sandbox::SCRATCH] >= 1);
  CHECK(rig.admin().list_sandboxes().size() == 12);
  EVENTUALLY(only_pool(rig).parked() == 2);
}

TEST_CASE("A sandbox tells the steps of its start, for as long as it has that VM") {
  Rig rig;
  const auto vmm_steps = [&](const std::string& id) {
    const Sandbox sandbox = rig.admin().inspect_steps(id);
    CHECK(std::is_sorted(sandbox.steps().begin(), sandbox.steps().end(),
                         [](const auto& left, const auto& right) { return left.at_ns() < right.at_ns(); }));
    std::string names;
    for (const Sandbox::Step& step : sandbox.steps()) names += step.in_vmm() ? step.name() + " " : "";
    return names;
  };
  const std::string forked = rig.create();
  CHECK(vmm_steps(forked) ==
        "vmm_woken plan_read memory_mapped disk_attached vcpus_loaded pages_mapped clocks_started devices_loaded "
        "guest_entered guest_answered ");
  CHECK(rig.admin().inspect(forked).steps().empty());

  rig.admin().set_pool("probe", 1);
  EVENTUALLY(only_pool(rig).parked() == 1);
  CHECK(vmm_steps(rig.create()) == "vmm_woken clocks_started guest_entered guest_answered ");

  rig.admin().pause(forked);
  rig.admin().resume(forked);
  CHECK(rig.admin().inspect_steps(forked).steps().empty());
}

TEST_CASE("Parked VMs use no CPU, and pool settings persist") {
  Rig rig;
  rig.admin().set_pool("probe", 3, 5);
  rig.start();
  CHECK(only_pool(rig).max() == 5);
  EVENTUALLY(only_pool(rig).parked() == 3 && rig.vms().size() == 3);
  const auto used = [&] {
    std::chrono::nanoseconds sum{};
    for (const pid_t pid : rig.processes()) sum += cpu_time(pid);
    return sum;
  };
  const auto before = used();
  std::this_thread::sleep_for(500ms);
  CHECK(used() - before < 2ms);
  rig.admin().remove_pool("probe");
  EVENTUALLY(rig.vms().empty());
  rig.start();
  CHECK(rig.admin().list_pools().empty());
}

TEST_CASE("Killing parked VMs fails no claim") {
  Rig rig;
  EVENTUALLY(rig.vms().empty());
  rig.admin().set_pool("probe", 3);
  for (int round = 0; round < 15; ++round) {
    EVENTUALLY(only_pool(rig).parked() == 3 && rig.vms().size() == 3);
    for (const pid_t pid : rig.vms()) send_signal(pid, SIGKILL);
    const std::string id = rig.create();
    CHECK(rig.answers(id));
    rig.admin().remove(id);
  }
}

TEST_CASE("Retagging during claims gives no failed or outdated one") {
  Rig rig;
  std::map<std::string, std::string> sums;
  for (const std::string name : {"even", "odd"}) {
    const std::string sum = rig.publish(name, 16, name.size());
    sums[rig.admin().inspect_snapshot(name).id()] = sum;
  }
  rig.admin().tag_snapshot("odd", "probe");
  rig.admin().set_pool("probe", 3);
  for (int round = 0; round < 12; ++round) {
    EVENTUALLY(only_pool(rig).parked() == 3);
    Client racer = rig.daemon.connect();
    const std::array racing{racer.connection().start(create_request()), racer.connection().start(create_request())};
    const std::string current = rig.admin().tag_snapshot(round % 2 == 0 ? "even" : "odd", "probe").id();
    std::vector made{rig.admin().create("probe")};
    CHECK(made.front().snapshot_id() == current);
    for (const uint64_t call : racing) made.push_back(outcome(racer, call).sandbox());
    for (const Sandbox& sandbox : made) {
      CHECK(rig.checksum(sandbox.id(), 0, 16) == sums.at(sandbox.snapshot_id()));
      rig.admin().remove(sandbox.id());
    }
    EVENTUALLY(only_pool(rig).snapshot_id() == current);
  }
}

TEST_CASE("Refills that fail back off, and recover once the name is mended") {
  Rig rig;
  rig.publish("flawed", 256, 1);
  const std::string snapshot_id = rig.admin().inspect_snapshot("flawed").id();
  rig.daemon.stop(SIGTERM);
  rig.damage(snapshot_id);
  rig.start();
  rig.admin().set_pool("flawed", 2);
  EVENTUALLY(only_pool(rig).last_error().find(snapshot_id) != std::string::npos);
  const auto before = cpu_time(rig.daemon.pid());
  std::this_thread::sleep_for(1s);
  CHECK(cpu_time(rig.daemon.pid()) - before < 200ms);
  rig.admin().tag_snapshot("probe", "flawed");
  EVENTUALLY(only_pool(rig).parked() == 2);
  CHECK(only_pool(rig).last_error().empty());
}

TEST_CASE("A pool grows with demand and shrinks when idle") {
  Rig rig;
  rig.admin().set_pool("probe", 2, 3);
  EVENTUALLY(only_pool(rig).parked() == 2);
  EVENTUALLY(rig.admin().remove(rig.create()), only_pool(rig).target() == 3);
  EVENTUALLY(rig.admin().remove(rig.create()), std::this_thread::sleep_for(100ms), only_pool(rig).parked() == 3);
  EVENTUALLY(only_pool(rig).parked() == 2 && rig.vms().size() == 2);
}

TEST_CASE("An idempotency key makes each kind of retry safe") {
  Rig rig({.flags = {"--on-stop", "pause"}});
  const auto create = [&](const proto::Request& request) {
    return outcome(rig.admin(), rig.admin().connection().start(request)).sandbox().id();
  };
  const proto::Request request = create_request({}, "first");
  std::vector<uint64_t> calls(5);
  for (uint64_t& call : calls) call = rig.admin().connection().start(request);
  const std::string id = create(create_request(patient(), "first"));
  for (const uint64_t call : calls) CHECK(outcome(rig.admin(), call).sandbox().id() == id);

  proto::Request other = request;
  other.mutable_create()->set_count(2);
  CHECK_FAILS(create(other), conflict, id);
  Client stranger = rig.tenant("stranger");
  CHECK(outcome(stranger, stranger.connection().start(request)).sandbox().id() != id);

  rig.daemon.connect().connection().start(create_request({}, "second"));
  EVENTUALLY(rig.admin().list_sandboxes().size() == 3);
  const std::string second = create(create_request({}, "second"));
  CHECK(rig.admin().list_sandboxes().size() == 3);

  rig.start();
  CHECK(create(request) == id);
  CHECK(rig.answers(second));
  rig.daemon.stop(SIGKILL);
  rig.start();
  CHECK(create(create_request({}, "second")) == second);
  rig.admin().remove(id);
  CHECK(create(request) != id);
}

}  // namespace forkd::test
