#include "base/async/descriptor.h"

#include <boost/asio/posix/stream_descriptor.hpp>

#include "base/async/notifier.h"
#include "base/fd.h"

namespace forkd {

Task<bool> until_ready(int fd, ReadyFor use, Clock::time_point deadline) {
  using Descriptor = asio::posix::stream_descriptor;
  const Executor executor = co_await asio::this_coro::executor;
  Descriptor watched(executor, duplicate(fd).release());
  const auto ready = std::make_shared<Notifier>();
  watched.async_wait(use == ReadyFor::reading ? Descriptor::wait_read : Descriptor::wait_write,
                     [ready](const boost::system::error_code&) { ready->notify_all(); });
  co_return co_await ready->wait(deadline);
}

}  // namespace forkd
