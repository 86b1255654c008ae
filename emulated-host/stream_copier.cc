#include "emulated-host/stream_copier.h"

#include <poll.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/units.h"
#include "emulated-host/link.h"
#include "emulated-host/signal_queue.h"

namespace forkd::emulated {
namespace {

// Returns when the source ends or the sink's reader has gone. Either descriptor may be non-blocking.
void copy_stream(int source, int sink) {
  block_all_signals();
  std::vector<char> buffer(64 * kib);
  Backlog backlog;
  for (;;) {
    std::array watched{pollfd{backlog.empty() ? source : -1, POLLIN},
                       pollfd{sink, static_cast<short>(backlog.empty() ? 0 : POLLOUT)}};
    if (retry_interrupted([&] { return ::poll(watched.data(), watched.size(), -1); }) < 0) return;
    if ((watched[1].revents & ~POLLOUT) != 0) return;
    if (backlog.empty()) {
      const ssize_t count = ::read(source, buffer.data(), buffer.size());
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      if (count <= 0) return;
      backlog.append({buffer.data(), static_cast<size_t>(count)});
    }
    if (!backlog.write_to(sink)) return;
  }
}

}  // namespace

Fd StreamCopier::reader_of(int source) {
  Pipe pipe = make_pipe();
  threads_.emplace_back([source](Fd sink) { copy_stream(source, sink.get()); }, std::move(pipe.write_end));
  return std::move(pipe.read_end);
}

Fd StreamCopier::writer_to(int sink) {
  Pipe pipe = make_pipe();
  threads_.emplace_back([sink](Fd source) { copy_stream(source.get(), sink); }, std::move(pipe.read_end));
  return std::move(pipe.write_end);
}

}  // namespace forkd::emulated
