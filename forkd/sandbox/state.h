#pragma once

#include "base/async/notifier.h"
#include "base/async/semaphore.h"
#include "base/error.h"

namespace forkd::daemon {

enum class Phase : uint8_t {
  starting,  // It is not in the table yet.
  running,
  pausing,
  frozen,  // Its time ran out and its pause failed, so its vCPUs stand still until the next attempt.
  paused,
  resuming,  // It is still paused, and one call is getting it a VM.
  removing,
  ended,
};

// Where a sandbox is in its life, and whose turn it is to take it further.
class SandboxState {
 public:
  bool is(Phase phase) const { return phase_ == phase; }
  bool is_on_disk() const { return is(Phase::paused) || is(Phase::resuming); }
  // Throws if no sandbox can take this step, which would be our own bug.
  void move_to(Phase next);
  Task<> until_past(Phase phase);

  // Whoever captures the sandbox, pauses it, wakes it or changes its pin holds the turn.
  using Turn = Semaphore::Permit;
  Task<Turn> take_turn() { return turn_.acquire(); }
  // For a pause that cannot wait. Until it has the turn, throw_if_overtaken() throws `reason`.
  Task<Turn> take_turn_urgently(Error reason);
  // For those who have just got the turn, and would hold it for long.
  void throw_if_overtaken() const;

 private:
  Phase phase_ = Phase::starting;
  Notifier moved_;
  Semaphore turn_{1};
  std::optional<Error> overtaken_because_;
};

}  // namespace forkd::daemon
