#include "pool/foreground.h"

#include "base/async/notifier.h"

namespace forkd::pool {
namespace {

struct Foreground {
  BusySpell spell;
  Notifier released;
};

const std::shared_ptr<Foreground>& loops_foreground() {
  static thread_local const auto foreground = std::make_shared<Foreground>();
  return foreground;
}

}  // namespace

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

RefillHold hold_refills() {
  const auto began = Clock::now();
  loops_foreground()->spell.begin(began);
  return {loops_foreground().get(), [foreground = loops_foreground(), began](void*) {
            foreground->spell.end(began, Clock::now());
            foreground->released.notify_all();
          }};
}

Task<> give_way_to_clients() {
  Foreground& foreground = *loops_foreground();
  while (Clock::now() < foreground.spell.refills_from())
    co_await foreground.released.wait(foreground.spell.refills_from());
}

}  // namespace forkd::pool
