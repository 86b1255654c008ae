#include "base/async/workers.h"

#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

namespace forkd {

struct Workers::Threads : asio::thread_pool {
  using thread_pool::thread_pool;
};

Workers::Workers(size_t threads) : threads_(std::make_unique<Threads>(threads)) {}

Workers::~Workers() = default;

Executor Workers::executor() const {
  return threads_->get_executor();
}

Task<> Workers::run(std::function<void()> job) {
  return call_on(executor(), std::move(job));
}

void Workers::post(std::function<void()> job) {
  asio::post(*threads_, std::move(job));
}

void Workers::discard(std::shared_ptr<void> object) {
  asio::post(*threads_, [held = std::move(object)] {});
}

Task<> run_blocking(std::function<void()> job) {
  static thread_local Workers helper(1);
  return helper.run(std::move(job));
}

}  // namespace forkd
