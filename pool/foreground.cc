#include "pool/foreground.h"

namespace forkd::pool {

void BusySpell::begin(Clock::time_point now) {
  if (now >= quiet_from()) first_began_ = now;
  under_way_.insert(now);
}

void BusySpell::end(Clock::time_point began, Clock::time_point now) {
  under_way_.erase(under_way_.find(began));
  last_ended_ = now;
}

Clock::time_point BusySpell::quiet_from() const {
  return under_way_.empty() ? last_ended_ + grace : std::max(last_ended_ + grace, *under_way_.rbegin() + longest);
}

Foreground::Hold Foreground::hold() {
  const auto began = Clock::now();
  state_->spell.begin(began);
  return {state_.get(), [state = state_, began](void*) {
            state->spell.end(began, Clock::now());
            state->released.notify_all();
          }};
}

Task<> Foreground::give_way() const {
  const auto state = state_;
  while (Clock::now() < state->spell.refills_from()) co_await state->released.wait(state->spell.refills_from());
}

}  // namespace forkd::pool
