#include "base/async/loops.h"

#include <pthread.h>
#include <spdlog/spdlog.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <thread>

#include "base/text.h"

namespace forkd {
namespace {

size_t& current_loop() {
  static thread_local size_t index = 0;
  return index;
}

}  // namespace

struct Loops::Context {
  asio::io_context loop{1};
  asio::executor_work_guard<asio::io_context::executor_type> until_stopped{loop.get_executor()};
};

Loops::Loops(size_t count) {
  while (contexts_.size() < count) {
    executors_.emplace_back(contexts_.emplace_back(std::make_unique<Context>())->loop.get_executor());
  }
}

Loops::~Loops() = default;

size_t Loops::current() {
  return current_loop();
}

void Loops::run_one(size_t index) {
  current_loop() = index;
  try {
    contexts_[index]->loop.run();
  } catch (const std::exception& error) {
    spdlog::error("{}", error.what());
    stop();
  }
}

void Loops::run() {
  std::vector<std::jthread> threads;
  const OnExit stop_before_joining([this] { stop(); });
  for (size_t index = 1; index < size(); ++index) {
    threads.emplace_back([this, index] {
      ::pthread_setname_np(::pthread_self(), cat("loop-", index).c_str());
      run_one(index);
    });
  }
  run_one(0);
}

void Loops::stop() {
  for (const auto& context : contexts_) context->loop.stop();
}

Task<> Loops::call_on_each(std::function<void()> job) const {
  for (const Executor& executor : executors_) co_await call_on(executor, job);
}

}  // namespace forkd
