#include "forkd/fleet/placement.h"

#include <algorithm>
#include <array>
#include <catch2/catch.hpp>

#include "base/units.h"
#include "forkd/fleet/gateway/identities.h"

namespace forkd::fleet {
namespace {

constexpr NodeLoad idle{.headroom_bytes = 10 * gib, .max_sandboxes = 1000, .has_snapshot = true};

TEST_CASE("a warm VM wins over an idle node, unless its own node is full") {
  NodeLoad warm = idle;
  warm.has_warm_vm = true;
  warm.sandboxes = 999;
  CHECK(placement_cost(warm) < placement_cost(idle));
  warm.sandboxes = 1000;
  CHECK(placement_cost(idle) < placement_cost(warm));
}

TEST_CASE("nodes fill by their headroom, and one pulls only when the others are busy") {
  std::array nodes{idle, idle, idle};
  nodes[1].headroom_bytes *= 2;
  nodes[2].has_snapshot = false;
  const auto place = [&](int count) {
    for (; count > 0; --count) {
      NodeLoad& chosen = *std::ranges::min_element(nodes, {}, placement_cost);
      ++chosen.sandboxes;
      chosen.has_snapshot = true;
    }
  };
  place(30);
  CHECK(nodes[2].sandboxes == 0);
  place(370);
  CHECK(std::array{nodes[0].sandboxes, nodes[1].sandboxes, nodes[2].sandboxes} == std::array{100U, 200U, 100U});
}

TEST_CASE("a volume's family is its owner and its name up to a dot, whoever makes it") {
  CHECK(volume_family("acme", "ci") == "acme@ci");
  CHECK(volume_family("acme.eu", "ci.src.old") == "acme.eu@ci");
  CHECK(volume_family("admin", "acme.eu@ci.cache") == "acme.eu@ci");
}

TEST_CASE("a connection has only so many identities, and one that is refused does not leave it the last") {
  Identities<size_t> identities;
  for (size_t number = 0; number < max_identities; ++number) identities.change_to(cat(number), number);
  CHECK(*identities.current() == max_identities - 1);

  identities.change_to("one more", max_identities);
  CHECK_THROWS_WITH(identities.current(), Catch::Contains("open another connection"));
  CHECK(identities.sessions.size() == max_identities);

  identities.change_to("7", max_identities);
  CHECK(*identities.current() == 7);
}

}  // namespace
}  // namespace forkd::fleet
