#include "forkd/sandbox/state.h"

#include <catch2/catch.hpp>

#include "tests/services/on_loops.h"

namespace forkd::test {
namespace {

Task<> use_turn(daemon::SandboxState& state) {
  const auto turn = co_await state.take_turn();
  state.throw_if_overtaken();
}

}  // namespace

TEST_CASE("A sandbox that is being removed never runs again") {
  using enum daemon::Phase;
  daemon::SandboxState state;
  for (const daemon::Phase next : {running, pausing, frozen, pausing, paused, resuming, running, removing}) {
    state.move_to(next);
  }
  for (const daemon::Phase next : {starting, running, pausing, frozen, paused, resuming})
    CHECK_THROWS(state.move_to(next));
  state.move_to(ended);
  CHECK_THROWS(state.move_to(removing));
}

TEST_CASE("An urgent pause makes those ahead of it give way, and not those behind it") {
  Loops loops(1);
  daemon::SandboxState state;
  const RunningLoops running(loops);
  daemon::SandboxState::Turn held = start_on(loops[0], state.take_turn()).get();
  auto ahead = start_on(loops[0], use_turn(state));
  auto urgent = start_on(loops[0], state.take_turn_urgently(Error(ErrorCode::conflict, "memory is short")));
  auto behind = start_on(loops[0], use_turn(state));
  start_on(loops[0], yield_to_others()).get();
  held.reset();
  CHECK_THROWS_WITH(ahead.get(), "memory is short");
  urgent.get();
  CHECK_NOTHROW(behind.get());
}

}  // namespace forkd::test
