#include "guest-init/exec/input_queue.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "proto/wire_limits.h"

namespace forkd::guest {

InputQueue::InputQueue(EventLoop& loop, Fd sink, Callback on_writable)
    : sink_(std::move(sink)), watch_(loop, Watch::For::writing, std::move(on_writable)) {}

void InputQueue::push(std::string_view bytes) {
  if (ended_ && !bytes.empty()) fail(ErrorCode::invalid_argument, "received input after its end");
  if (uncredited_bytes_ + bytes.size() > stream_window_bytes) {
    fail(ErrorCode::invalid_argument, "received more than ", stream_window_bytes, " bytes of input ahead of credit");
  }
  queued_ += bytes;
  uncredited_bytes_ += bytes.size();
}

void InputQueue::end(std::string_view trailer) {
  if (!std::exchange(ended_, true)) queued_ += trailer;
}

void InputQueue::close() {
  watch_.stop();
  sink_.reset();
}

void InputQueue::change_sender(bool will_send) {
  if (will_send && queued_.size() > stream_window_bytes) {
    fail(ErrorCode::conflict, "the command has yet to read the input that it was sent before");
  }
  uncredited_bytes_ = 0;
}

size_t InputQueue::flush() {
  size_t consumed = queued_.size();
  if (sink_ && !queued_.empty()) {
    const ssize_t written = ::write(sink_.get(), queued_.data(), queued_.size());
    if (written >= 0) {
      consumed = written;
    } else if (errno == EAGAIN) {
      consumed = 0;
    } else if (errno == EPIPE || errno == EIO) {
      close();
    } else {
      check(written, "pass input on");
    }
  }
  queued_.erase(0, consumed);

  if (!queued_.empty()) {
    watch_.start(sink_.get());
  } else {
    watch_.stop();
    queued_.shrink_to_fit();
    if (ended_) close();
  }
  const size_t owed = std::min(consumed, uncredited_bytes_);
  uncredited_bytes_ -= owed;
  return owed;
}

}  // namespace forkd::guest
