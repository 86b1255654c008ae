#include "forkd/sandbox/state.h"

namespace forkd::daemon {
namespace {

bool can_follow(Phase now, Phase next) {
  using enum Phase;
  switch (next) {
    case starting:
      return false;
    case running:
      return now != running && now != removing && now != ended;
    case pausing:
      return now == running || now == frozen;
    case frozen:
      return now == pausing;
    case paused:
      return now == starting || now == pausing || now == resuming;
    case resuming:
      return now == paused;
    case removing:
      return now != starting && now != ended;
    case ended:
      return now != ended;
  }
  return false;
}

}  // namespace

void SandboxState::move_to(Phase next) {
  if (!can_follow(phase_, next)) {
    fail(ErrorCode::internal, "a sandbox cannot go from phase ", static_cast<int>(phase_), " to ",
         static_cast<int>(next));
  }
  phase_ = next;
  moved_.notify_all();
}

Task<> SandboxState::until_past(Phase phase) {
  while (is(phase)) co_await moved_.wait();
}

Task<SandboxState::Turn> SandboxState::take_turn_urgently(Error reason) {
  overtaken_because_ = std::move(reason);
  Turn turn = co_await take_turn();
  overtaken_because_.reset();
  co_return turn;
}

void SandboxState::throw_if_overtaken() const {
  if (overtaken_because_) throw Error(*overtaken_because_);
}

}  // namespace forkd::daemon
