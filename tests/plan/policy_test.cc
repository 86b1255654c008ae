#include <catch2/catch.hpp>
#include <cmath>

#include "base/units.h"
#include "bench/plan/guard.h"
#include "pool/admission.h"
#include "tests/plan/made_up_plan.h"

namespace forkd::test {
namespace {

using namespace bench::plan;
using Catch::Contains;

std::vector<Step> ramp_on_host_that_holds(double most_rate, const Request& request) {
  std::vector<Step> steps;
  while (const auto rate = next_rate(steps, request, request.lifetime)) {
    steps.push_back(made_up_step(*rate, *rate > most_rate ? 100 : 0));
  }
  return steps;
}

TEST_CASE("Weights become shares, and the command suits the guest") {
  const Request request = parse_request({.snapshots = {"base=3", "db"}, .objective = "p99.9=1.5s", .socket = "s"});
  CHECK(request.mix.at(0).fraction == 0.75);
  CHECK(request.mix.at(1).snapshot == "db");
  CHECK(request.objective.percent == 99.9);
  CHECK(request.objective.limit_ms == 1500);
  CHECK(request.command == std::vector<std::string>{"true"});
  CHECK(parse_request({}).command == std::vector<std::string>{"ping"});
}

TEST_CASE("Bad input is refused with the flag's name") {
  const std::vector<std::pair<Arguments, std::string>> cases{
      {{.snapshots = {"probe=0"}}, "--snapshot: 'probe=0' needs a weight"},
      {{.snapshots = {"probe=nan"}}, "needs a weight"},
      {{.snapshots = {"a", "a:latest"}}, "named twice"},
      {{.snapshots = {"a\"b"}, .socket = "s"}, "--snapshot"},
      {{.snapshots = {"base"}}, "--import"},
      {{.snapshots = {"probe-big"}}, "not a size"},
      {{.lifetime = "long"}, "--lifetime"},
      {{.rate = std::nan("")}, "--rate"},
      {{.objective = "100ms"}, "--objective: write it like"},
      {{.objective = "p100=1s"}, "from p50"},
      {{.objective = "p99=100"}, "a unit"},
      {{.objective = "p99=0ms"}, "longer than zero"},
      {{.until = "exit"}, "--until"},
      {{.socket = "s", .imports = {"f"}}, "do not go with --socket"},
      {{.imports = {"f"}}, "name the snapshots of --import"},
      {{.snapshots = {"a"}, .imports = {"a="}}, "FILE or NAME=FILE"},
      {{.duration = "0"}, "--duration"},
      {{.steps = -1}, "--steps"},
      {{.max_memory = "4"}, "--max-memory"},
      {{.target_cpus = 64}, "give both"},
      {{.json = true, .csv = true}, "either"}};
  for (const auto& each : cases) CHECK_THROWS_WITH(parse_request(each.first), Contains(each.second));
}

TEST_CASE("An import may have a name, and its file may have an equals sign or start with a dash") {
  const auto imports = parse_request({.snapshots = {"db"}, .imports = {"db:1=/a=b", "/a=b", "-f"}}).imports;
  CHECK(imports.at(0).name == "db:1");
  CHECK(imports.at(0).file == "/a=b");
  CHECK(imports.at(1).name.empty());
  CHECK(imports.at(1).file == "/a=b");
  CHECK_THAT(imports.at(2).file, Catch::StartsWith("/") && Catch::EndsWith("/-f"));
}

TEST_CASE("A step replaces a few lost sandboxes, and stops if it cannot start with all") {
  CHECK(keeps_filling(100, 99, 5));
  CHECK_FALSE(keeps_filling(100, 99, 6));
  CHECK_FALSE(keeps_filling(100, 100, 0));
  CHECK(keeps_filling(1, 0, 0));
  CHECK_FALSE(keeps_filling(1, 0, 1));

  CHECK_FALSE(find_shortfall(100, 100, 5, 0));
  CHECK(find_shortfall(100, 60, 5, 1).value().resource == "admission");
  CHECK(find_shortfall(100, 60, 1, 5).value().resource == "failures");
  CHECK(find_shortfall(100, 60, 6, 0).value().evidence == "only 60 of 100 sandboxes started");
}

TEST_CASE("A step holds up to exactly the tolerated share of misses, of which a refusal is one") {
  const Objective objective;
  Step step = made_up_step(100, 10);
  CHECK(judge(step, objective) == Verdict::held);
  step.latencies_ms.back() = never_ms;
  CHECK(count_misses(step, objective) == 11);
  CHECK(judge(step, objective) == Verdict::broke);
  CHECK(judge(Step(), objective) == Verdict::broke);
  step = made_up_step(100);
  step.stopped = Limit{"memory", ""};
  CHECK(judge(step, objective) == Verdict::stopped);
}

TEST_CASE("A step lasts until its percentile means something, and ends early only when it cannot hold") {
  const Request request = made_up_request();
  CHECK(measuring_time(request, 1000) == request.duration);
  CHECK(measuring_time(request, 2).count() == Approx(150));
  CHECK_FALSE(is_hopeless(100, 1000, request.objective));
  CHECK(is_hopeless(300, 1000, request.objective));
  CHECK_FALSE(is_hopeless(500, 1000, {.percent = 50}));
}

TEST_CASE("The ramp closes in on the limit from either side, and the check's two loads lie around it") {
  const Request request = made_up_request();
  for (const double most : {3.0, 49.0, 50.0, 333.0, 3000.0}) {
    CAPTURE(most);
    const std::vector<Step> steps = ramp_on_host_that_holds(most, request);
    const Bracket bracket = find_bracket(steps, request.objective);
    REQUIRE((bracket.held != nullptr && bracket.broken != nullptr));
    CHECK(bracket.held->rate <= most);
    CHECK(bracket.broken->rate <= 1.1 * bracket.held->rate);
    CHECK(overload_factor * safety_margin * bracket.held->rate > most);
  }
}

TEST_CASE("The ramp ends on a host that always holds, and on one that never does") {
  Request request = made_up_request();
  CHECK(ramp_on_host_that_holds(1e9, request).size() == request.steps);
  request.steps = 100;
  CHECK(ramp_on_host_that_holds(0, request).size() == 8);
}

TEST_CASE("After a stop, the ramp goes on from what had fitted") {
  const Request request = made_up_request();
  std::vector steps{made_up_step(10'000)};
  steps[0].stopped = Limit{"memory", ""};
  steps[0].peak_sandboxes = 1000;
  CHECK(next_rate(steps, request, request.lifetime) == 100);
  steps.push_back(made_up_step(190));
  CHECK_FALSE(next_rate(steps, request, request.lifetime));
}

TEST_CASE("The limiting resource is the one that the broken step shows") {
  const auto limit_with = [](const CpuUse& cpu, size_t refused = 0, size_t failed = 0) {
    Step step = made_up_step(100, 100);
    step.cpu = cpu;
    step.refusals = {{"vcpus", refused}};
    step.failures = failed;
    return find_limit(step, {}).resource;
  };
  CHECK(limit_with({.busy = 0.9}) == "cpu");
  CHECK(limit_with({.busy = 0.9}, 10, 10) == "cpu");
  CHECK(limit_with({.busy = 0.9}, 60) == "admission");
  CHECK(limit_with({.busy = 0.9}, 0, 60) == "failures");
  CHECK(limit_with({.busy = 0.2, .daemon_thread = 0.95}) == "daemon_thread");
  CHECK(limit_with({.busy = 0.2, .generator = 0.95}) == "generator");
  CHECK(limit_with({.busy = 0.2, .io_wait = 0.5}) == "disk_io");
  CHECK(limit_with({.busy = 0.2}) == "latency");
}

TEST_CASE("The guard stops before memory, disk or process IDs run out") {
  const HostReading start{100 * gib, 90 * gib, 500, 32768, 85 * gib, 50 * gib};
  const auto danger_with = [&](uint64_t HostReading::* field, uint64_t value, std::optional<uint64_t> budget = {}) {
    HostReading now = start;
    now.*field = value;
    return find_danger(start, now, budget).value_or(Limit{"none"}).resource;
  };
  CHECK(danger_with(&HostReading::available_bytes, 11 * gib) == "none");
  CHECK(danger_with(&HostReading::available_bytes, 9 * gib) == "memory");
  CHECK(danger_with(&HostReading::available_bytes, 88 * gib, gib) == "memory");
  CHECK(danger_with(&HostReading::available_bytes, 95 * gib, gib) == "none");
  CHECK(danger_with(&HostReading::headroom_bytes, 8 * gib) == "memory");
  CHECK(danger_with(&HostReading::available_disk_bytes, 3 * gib) == "none");
  CHECK(danger_with(&HostReading::available_disk_bytes, 3 * gib / 2) == "disk");
  CHECK(danger_with(&HostReading::tasks, 26'000) == "none");
  CHECK(danger_with(&HostReading::tasks, 27'000) == "pids");
}

TEST_CASE("On a disk that was nearly full already, the guard lets a run take half of what is left") {
  const HostReading start{100 * gib, 90 * gib, 500, 32768, 85 * gib, gib};
  HostReading now = start;
  now.available_disk_bytes = gib / 2;
  CHECK_FALSE(find_danger(start, now, {}));
  --now.available_disk_bytes;
  CHECK(find_danger(start, now, {}).value().resource == "disk");
}

TEST_CASE("A step leaves the daemon descriptors, and its other clients room") {
  CHECK(find_ceiling(3000, true, {}).sandboxes == 2700);
  CHECK(find_ceiling(3000, true, 5000).limit.resource == "descriptors");
  CHECK(find_ceiling(3000, false, {}).limit.resource == "admission");
  CHECK(find_ceiling(3000, false, 20).sandboxes == 20);
}

TEST_CASE("With the advice, forkd's admission takes the planned sandboxes and not one more") {
  const HostSize host{2, 24 * gib};
  const MemoryUse memory = made_up_step(100).memory;
  for (const uint32_t planned : {4U, 500U, 2000U}) {
    CAPTURE(planned);
    const Settings settings = advise(made_up_request(), made_up_mix(), memory, host, planned, 100);
    pool::Admission admission({.growth_reserve = settings.growth_reserve,
                               .memory_overcommit = settings.memory_overcommit,
                               .vcpu_overcommit = settings.vcpu_overcommit,
                               .sandboxes = settings.sandboxes});
    const uint64_t taken = planned * (10 * mib);
    admission.observe({host.cpus, host.memory_bytes, host.memory_bytes - taken - gib, taken, gib});
    admission.submit("t", {}, {1, {planned, planned, planned * 5 / 4, planned * (448 * mib)}});
    admission.submit("t", {}, {2, {1, 1, 1, 256 * mib}});
    const auto decisions = admission.decide({});
    CHECK_FALSE(decisions.at(0).refusal);
    CHECK(decisions.at(1).refusal.value().resource() == "sandboxes");
  }
}

TEST_CASE("The limit on sandboxes allows for chance, within the ceiling") {
  CHECK(admission_limit(100, 120, 1000) == 140);
  CHECK(admission_limit(10'000, 12'500, 20'000) == 12'500);
  CHECK(admission_limit(100, 120, 130) == 130);
}

TEST_CASE("Each pool follows its snapshot's share of the rate") {
  const Pools pools = size_pools(made_up_mix(), 400);
  // A tenth of a second's arrivals, and three standard deviations.
  CHECK(pools.at("base").min == Approx(30 + 3 * std::sqrt(30)).margin(2));
  CHECK(pools.at("acme@db:1.2").min == Approx(10 + 3 * std::sqrt(10)).margin(2));
  CHECK(size_pools(made_up_mix(), 0.01).at("base") == PoolSize{1, 2});
}

TEST_CASE("The pool of a snapshot's ID is a command in a comment, since the configuration takes only names") {
  const std::string toml = to_toml({.pools = {{"0123456789abcdef", {2, 4}}, {"base", {3, 6}}}});
  CHECK_THAT(toml, Contains("\n# forkctl pool set 0123456789abcdef --min 2 --max 4\n") && !Contains("pools.\"0123") &&
                       Contains("[fleet.pools.\"base\"]\nmin = 3\nmax = 6\n"));
}

TEST_CASE("An estimate is the lowest of its bounds") {
  const auto estimate_for = [](const HostSize& target, const char* limit = "cpu") {
    return extrapolate(made_up_request(), made_up_mix(), made_up_step(100), {limit}, 2, target);
  };
  const auto lowest = [&](const HostSize& target, const char* limit = "cpu") {
    const Bound bound = estimate_for(target, limit).bounds.front();
    return std::pair(bound.resource, std::lround(bound.sandboxes));
  };
  using Lowest = std::pair<std::string, long>;
  CHECK(lowest({2, 24 * gib}) == Lowest("cpu", 400));
  CHECK(lowest({8, 100 * gib}) == Lowest("cpu", 1600));
  // The daemon's loops grow with the CPUs, but only up to 32.
  CHECK(lowest({64, 1000 * gib}) == Lowest("cpu", 12800));
  CHECK(lowest({1024, 10000 * gib}) == Lowest("daemon_thread", 32 * 2800));
  // Four fifths of the 8 GiB beside the floor and the caches, at 10 MiB each.
  CHECK(lowest({64, 10 * gib}) == Lowest("memory", 655));
  CHECK(lowest({64, gib}) == Lowest("memory", 0));
  CHECK(lowest({64, 100 * gib}, "disk_io") == Lowest("disk_io", 400));
  CHECK(estimate_for({8, 100 * gib}).rate.value() == Approx(320));
}

}  // namespace
}  // namespace forkd::test
