#include "pool/foreground.h"

#include <catch2/catch.hpp>

namespace forkd::pool {
namespace {

using namespace std::chrono_literals;

constexpr Clock::time_point spell_start = Clock::time_point() + 1h;

TEST_CASE("A refill waits for a launch, and then for the first command that follows it") {
  BusySpell spell;
  CHECK(spell.refills_from() < spell_start);
  spell.begin(spell_start);
  spell.end(spell_start, spell_start + 1ms);
  CHECK(spell.refills_from() == spell_start + 1ms + BusySpell::grace);

  const auto command = spell_start + 1ms + BusySpell::grace / 2;
  spell.begin(command);
  CHECK(spell.refills_from() == spell_start + BusySpell::longest);
  spell.end(command, spell_start + 5ms);
  CHECK(spell.refills_from() == spell_start + 5ms + BusySpell::grace);
}

TEST_CASE("Steady demand holds refills up only once") {
  BusySpell spell;
  for (auto now = spell_start; now < spell_start + 1s; now += 1ms) {
    spell.begin(now);
    REQUIRE(spell.refills_from() == spell_start + BusySpell::longest);
    spell.end(now, now + 1ms);
  }
}

TEST_CASE("A command that runs for long does not keep later launches from their turn") {
  BusySpell spell;
  spell.begin(spell_start);
  const auto later = spell_start + 1s;
  CHECK(spell.refills_from() < later);
  spell.begin(later);
  CHECK(spell.refills_from() == later + BusySpell::longest);
  spell.end(later, later + 1ms);
  CHECK(spell.refills_from() == later + 1ms + BusySpell::grace);
}

}  // namespace
}  // namespace forkd::pool
