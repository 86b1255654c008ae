#include "forkd/http/connection_limit.h"

namespace forkd::http {

ConnectionLimit::Slot::Slot(ConnectionLimit& limit, Executor loop, std::function<void()> close)
    : limit_(limit), loop_(std::move(loop)), close_(std::make_shared<std::function<void()>>(std::move(close))) {
  const auto state = limit_.state_.lock();
  idle_place_ = state->idle.insert(state->idle.end(), this);
  if (++state->open <= limit_.max_open_) return;
  Slot& oldest = *state->idle.front();
  oldest.leave_queue(state->idle);
  oldest.evicted_ = true;
  --state->open;
  post_to(oldest.loop_, [weak = std::weak_ptr(oldest.close_)] {
    if (const auto close_oldest = weak.lock()) (*close_oldest)();
  });
}

ConnectionLimit::Slot::~Slot() {
  const auto state = limit_.state_.lock();
  leave_queue(state->idle);
  if (!evicted_) --state->open;
}

bool ConnectionLimit::Slot::set_busy() {
  const auto state = limit_.state_.lock();
  leave_queue(state->idle);
  return !evicted_;
}

void ConnectionLimit::Slot::set_idle() {
  const auto state = limit_.state_.lock();
  leave_queue(state->idle);
  if (!evicted_) idle_place_ = state->idle.insert(state->idle.end(), this);
}

void ConnectionLimit::Slot::leave_queue(std::list<Slot*>& idle) {
  if (const auto place = std::exchange(idle_place_, std::nullopt)) idle.erase(*place);
}

}  // namespace forkd::http
