#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/fd.h"
#include "guest-init/runtime/event_loop.h"

namespace forkd::guest {

// Carries a stream's Data from the host into a non-blocking descriptor, holding at most one window of it.
class InputQueue {
 public:
  // `on_writable` is to call flush(). Without a descriptor, or once its reader has gone, bytes are consumed unread,
  // so that a sender never waits for credit that cannot come.
  InputQueue(EventLoop& loop, Fd sink, Callback on_writable);

  // Throws if the host has overrun its window.
  void push(std::string_view bytes);
  // Queues bytes from outside the stream. No window limits them, so the caller must.
  void push_without_credit(std::string_view bytes) { queued_ += bytes; }
  size_t queued_bytes() const { return queued_.size(); }
  // Closes the descriptor once all has been written. `trailer` goes last, and earns no credit.
  void end(std::string_view trailer = {});
  // Closes the descriptor now.
  void close();

  bool is_open() const { return sink_ && !ended_; }
  // A new sender is owed no credit for what the last one left. Throws if that is more than a window.
  void change_sender(bool will_send);

  // Writes what fits. Returns the number of bytes consumed, for which the host is owed credit.
  size_t flush();

 private:
  Fd sink_;
  Watch watch_;
  std::string queued_;
  size_t uncredited_bytes_ = 0;
  bool ended_ = false;
};

}  // namespace forkd::guest
