#include "base/async/semaphore.h"

#include "base/async/notifier.h"

namespace forkd {

struct Semaphore::State {
  void release() {
    if (queue.empty()) {
      ++free;
      return;
    }
    queue.front().notify_all();
    queue.pop_front();
  }

  size_t free = 0;
  std::list<Wakeup> queue;
};

Semaphore::Semaphore(size_t capacity) : state_(std::make_shared<Locked<State>>(State{capacity})) {}

Task<Semaphore::Permit> Semaphore::acquire() const {
  const Executor executor = co_await asio::this_coro::executor;
  const auto shared = state_;
  std::optional<Wakeup> admitted;
  if (const auto state = shared->lock(); state->free > 0) {
    --state->free;
  } else {
    state->queue.push_back(admitted.emplace(executor));
  }
  if (admitted) co_await admitted->wait();
  co_return Permit(shared.get(), [shared](void*) { shared->lock()->release(); });
}

Task<Semaphore::Permit> KeyedMutex::acquire(std::string key) {
  Line* line = nullptr;
  {
    const auto lines = lines_.lock();
    line = &(*lines)[key];
    ++line->tasks;
  }
  Semaphore::Permit turn = co_await line->turn.acquire();
  co_return Semaphore::Permit(line, [this, line, key = std::move(key), turn = std::move(turn)](void*) mutable {
    turn.reset();
    const auto lines = lines_.lock();
    if (--line->tasks == 0) lines->erase(key);
  });
}

}  // namespace forkd
