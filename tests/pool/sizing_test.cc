#include <catch2/catch.hpp>
#include <deque>
#include <random>

#include "base/units.h"
#include "pool/capacity.h"
#include "pool/pool_sizer.h"
#include "pool/victims.h"

namespace forkd::pool {

using namespace std::chrono_literals;

TEST_CASE("More use never gives more room, a milder shortage or a later look") {
  for (uint32_t seed = 0; seed < 2000; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const auto up_to = [&](uint64_t most) { return random() % (most + 1); };
    Capacity before;
    HostReading& reading = before.reading;
    reading.cpus = 1 + up_to(63);
    reading.memory_bytes = (256 * mib) << up_to(12);
    reading.available_memory_bytes = up_to(reading.memory_bytes);
    reading.private_bytes = up_to(reading.memory_bytes - reading.available_memory_bytes);
    reading.reclaimable_bytes = up_to(reading.private_bytes);
    reading.disk_bytes = reading.available_disk_bytes = 100 * gib;
    if (up_to(1) == 0) before.limits.memory_bytes = up_to(2 * reading.memory_bytes);
    if (up_to(1) == 0) before.limits.host_reserve_bytes = up_to(2 * reading.memory_bytes);
    const uint64_t guest_bytes = up_to(8 * reading.memory_bytes), more_guest_bytes = guest_bytes + up_to(gib);

    Capacity after = before;
    const uint64_t growth = up_to(reading.available_memory_bytes);
    after.reading.available_memory_bytes -= growth;
    (up_to(1) == 0 ? after.reading.private_bytes : after.reading.cache_bytes) += growth;

    REQUIRE(before.usable_bytes() <= std::min(reading.memory_bytes, before.limits.memory_bytes.value_or(UINT64_MAX)));
    REQUIRE(before.free_bytes() - after.free_bytes() == static_cast<int64_t>(growth));
    REQUIRE(after.headroom_bytes(more_guest_bytes) <= before.headroom_bytes(guest_bytes));
    REQUIRE(after.shortage(more_guest_bytes) >= before.shortage(guest_bytes));
    // The reserve for growth alone never costs a sandbox.
    REQUIRE((after.shortage(guest_bytes) >= Shortage::pause_idle) == (after.free_bytes() < 0));
    REQUIRE(after.time_to_next_look() <= before.time_to_next_look());
    REQUIRE(after.time_to_next_look() > 0ms);
  }
}

TEST_CASE("Disks are held from the tenants that have written the most, and last from all that matter") {
  Capacity capacity{.limits = {.disk_reserve_bytes = gib}};
  const auto holds = [&](uint64_t available, uint64_t written) {
    capacity.reading.available_disk_bytes = available;
    return capacity.holds_disks(written, 50 * gib);
  };
  CHECK_FALSE(holds(2 * gib, 90 * gib));
  CHECK(holds(2 * gib - 1, 90 * gib));
  CHECK_FALSE(holds(gib / 2, 10 * gib));
  CHECK(holds(gib / 2 - 1, 10 * gib));
  CHECK_FALSE(holds(gib / 4, mib));
}

TEST_CASE("The victim of a shortage belongs to the tenant that holds the most, and is paused if any of those can be") {
  std::vector<Resident> residents{{"modest", 30}, {"greedy", 15}, {"greedy", 25}};
  CHECK(choose_victim(residents) == 2);
  residents[2].can_be_paused = false;
  CHECK(choose_victim(residents) == 1);
  residents[1].can_be_paused = false;
  CHECK(choose_victim(residents) == 2);
  CHECK_FALSE(choose_victim({}));
}

TEST_CASE("A pool's target covers a tenfold step within seconds, and then falls to the minimum") {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto rate = static_cast<double>(20 + random() % 300);
    const auto refill = std::chrono::milliseconds(1 + random() % 300);
    const uint32_t min = random() % 4, max = 1000;
    PoolSizer sizer;
    PoolSizer::TimePoint now{1h};
    std::deque<PoolSizer::TimePoint> refills_under_way;
    // Returns the share of arrivals that found a VM parked.
    const auto run = [&](double per_second, std::chrono::seconds span) {
      std::exponential_distribution<double> gap(per_second);
      double arrivals = 0, claims = 0;
      for (const auto end = now + span; now < end; ++arrivals) {
        now += std::chrono::ceil<std::chrono::nanoseconds>(PoolSizer::Seconds(gap(random)));
        for (; !refills_under_way.empty() && refills_under_way.front() <= now; refills_under_way.pop_front()) {
          sizer.note_refill(refill);
        }
        claims += sizer.target(now, min, max) > refills_under_way.size() ? 1 : 0;
        sizer.note_arrival(now);
        refills_under_way.push_back(now + refill);
      }
      return claims / arrivals;
    };
    run(rate / 10, 20s);
    run(rate, 3s);
    CHECK(run(rate, 10s) >= 0.95);
    CHECK(sizer.target(now, min, max) <= 2 * rate);
    CHECK(sizer.target(now, 0, 2) == 2);

    for (auto idle = 0s; idle < 60s; ++idle) {
      REQUIRE(sizer.target(now + idle + 1s, min, max) <= sizer.target(now + idle, min, max));
    }
    CHECK(sizer.target(now + 60s, min, max) == min);
  }
}

}  // namespace forkd::pool
