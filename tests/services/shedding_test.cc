#include "bench/probe_client.h"
#include "tests/services/fixture.h"

namespace forkd::test {
namespace {

// The test plays the monitor, and makes up its readings.
struct Shedding : InProcess {
  Shedding() = default;
  Shedding(const Shedding&) = delete;
  Shedding& operator=(const Shedding&) = delete;
  // Its tasks must not outlive the relief.
  ~Shedding() {
    eventually([this] { return ask_on(services.loops.home(), [this] { return relief.is_at_rest(); }); });
  }

  SandboxPtr holding(uint32_t mebibytes, const std::string& tenant) {
    SandboxPtr sandbox = create({}, tenant);
    bench::run_or_throw(client, sandbox->id, bench::probe_command("write", 0, mebibytes * mib / page_bytes, 1));
    sandbox->measure();
    return sandbox;
  }

  static void make_idle(const SandboxPtr& sandbox) { sandbox->summary.lock()->last_active -= std::chrono::minutes(2); }

  void act(pool::Shortage shortage) {
    pool::Occupancy host = services.gate.occupancy();
    pool::HostReading& reading = host.capacity.reading;
    reading.reclaimable_bytes = services.pools.totals().private_bytes;
    if (shortage == pool::Shortage::pause_idle)
      reading.available_memory_bytes = host.capacity.host_reserve_bytes() - mib;
    if (shortage == pool::Shortage::pause_busy) reading.available_memory_bytes = 0;
    REQUIRE(host.shortage() == shortage);
    services.pages.drop_unused();
    ask_on(services.loops.home(), [&] { relief.act(host, daemon::take_census(services.directory)); });
  }

  daemon::MemoryRelief relief{
      services.loops.home(),
      {services.loops, services.lifecycle, services.pools, services.pages, services.settings.idle_after}};
};

}  // namespace

TEST_CASE_METHOD(Shedding, "With enough memory nothing is shed") {
  const SandboxPtr sandbox = holding(8, "acme");
  make_idle(sandbox);
  act(pool::Shortage::none);
  CHECK(is(sandbox, Phase::running));
}

TEST_CASE_METHOD(Shedding, "Parked VMs go before any sandbox") {
  const SandboxPtr sandbox = holding(8, "acme");
  client.set_pool("probe", 1);
  REQUIRE(eventually([&] { return services.pools.totals().vms == 1; }));
  act(pool::Shortage::pause_busy);
  CHECK(services.pools.totals().vms == 0);
  CHECK(is(sandbox, Phase::running));
}

TEST_CASE_METHOD(Shedding, "A mild shortage pauses the largest idle sandbox, and none that is busy") {
  const SandboxPtr busy = holding(32, "acme"), large = holding(16, "acme"), small = holding(4, "acme");
  act(pool::Shortage::pause_idle);
  make_idle(large);
  make_idle(small);
  act(pool::Shortage::pause_idle);
  REQUIRE(eventually([&] { return is(large, Phase::paused); }));
  CHECK(large->describe().cause() == proto::Sandbox::MEMORY);
  CHECK(events_of(busy) == "CREATED");
  CHECK(events_of(small) == "CREATED");
  // Its next use resumes it.
  CHECK(answers(large));
}

TEST_CASE_METHOD(Shedding, "A severe shortage falls on the tenant that holds the most") {
  const SandboxPtr largest = holding(24, "modest"), first = holding(20, "greedy"), second = holding(12, "greedy");
  act(pool::Shortage::pause_busy);
  REQUIRE(eventually([&] { return is(first, Phase::paused); }));
  CHECK(events_of(largest) == "CREATED");
  CHECK(events_of(second) == "CREATED");
}

}  // namespace forkd::test
