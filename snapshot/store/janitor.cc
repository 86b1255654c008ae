#include "snapshot/store/janitor.h"

#include <pthread.h>

#include <future>
#include <memory>

namespace forkd::snapshot {

Janitor::Janitor() : thread_([this] { run(); }) {}

Janitor::~Janitor() {
  queue_.lock()->stopping = true;
  changed_.notify_one();
  thread_.join();
}

void Janitor::post(std::function<void()> chore) {
  queue_.lock()->chores.push_back(std::move(chore));
  changed_.notify_one();
}

void Janitor::wait() {
  const auto reached = std::make_shared<std::promise<void>>();
  const auto done = reached->get_future();
  post([reached] { reached->set_value(); });
  done.wait();
}

void Janitor::run() {
  pthread_setname_np(pthread_self(), "forkd-janitor");
  for (;;) {
    std::function<void()> chore;
    {
      auto queue = queue_.lock();
      changed_.wait(queue.native(), [&] { return queue->stopping || !queue->chores.empty(); });
      if (queue->chores.empty()) return;
      chore = std::move(queue->chores.front());
      queue->chores.pop_front();
    }
    chore();
  }
}

}  // namespace forkd::snapshot
