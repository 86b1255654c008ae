#include "pool/pool_policy.h"

#include <catch2/catch.hpp>
#include <random>

#include "base/units.h"

namespace forkd::pool {

using namespace std::chrono_literals;

TEST_CASE("Demand is one group's second request for one snapshot within a minute") {
  Demand demand({});
  const Demand::TimePoint start{};
  CHECK_FALSE(demand.note_request("base", "1", "a", start));
  CHECK_FALSE(demand.note_request("base", "1", "b", start + 1s));
  CHECK_FALSE(demand.note_request("other", "1", "a", start + 2s));
  CHECK(demand.note_request("base", "1", "a", start + 59s));
  CHECK_FALSE(demand.note_request("base", "2", "a", start + 60s));
  CHECK_FALSE(demand.note_request("base", "2", "a", start + 120s));

  Demand never({.automatic_idle = 0s});
  never.note_request("base", "1", "a", start);
  CHECK_FALSE(never.note_request("base", "1", "a", start));
}

TEST_CASE("A new pool serves the groups that have lately asked for its name or its snapshot") {
  Demand demand({});
  const Demand::TimePoint start{1h};
  demand.note_request("base", "1", "long ago", start);
  demand.note_request("base", "1", "by name", start + 10min);
  demand.note_request("alias", "2", "by snapshot", start + 11min);
  demand.note_request("other", "3", "unrelated", start + 12min);
  demand.forget_old_requests(start + 14min);
  const std::map<std::string, Demand::TimePoint> expected{{"by name", start + 10min}, {"by snapshot", start + 11min}};
  CHECK(demand.groups_of("base", "2", start + 15min) == expected);
}

TEST_CASE("Automatic pools take less room than pools that were set, and shrink before the host is short") {
  std::mt19937_64 random(1);
  const auto within = [&](int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(random); };
  constexpr int64_t much = 64 * mib;
  size_t parked = 0;
  for (int round = 0; round < 10000; ++round) {
    const ParkingRoom room{within(-much, 8 * much), within(-4, 40), within(0, much), within(0, 20)};
    const uint64_t cache_bytes = within(0, much);
    if (room.spare_bytes < 0 || room.spare_vms < 0) REQUIRE(automatic_pools_must_shrink(room));
    if (!may_park(room, cache_bytes, true)) continue;
    ++parked;
    REQUIRE(may_park(room, cache_bytes, false));
    REQUIRE_FALSE(automatic_pools_must_shrink(room));
  }
  CHECK(parked > 1000);
}

}  // namespace forkd::pool
