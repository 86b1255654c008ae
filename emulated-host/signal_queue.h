#pragma once

#include <csignal>
#include <initializer_list>
#include <optional>

#include "base/fd.h"

namespace forkd::emulated {

// While it exists, the given signals are read from a descriptor instead of being delivered.
class SignalQueue {
 public:
  SignalQueue(std::initializer_list<int> signals);
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  int fd() const { return fd_.get(); }
  // Does not wait.
  std::optional<int> take();

 private:
  sigset_t previous_mask_{};
  Fd fd_;
};

// For the calling thread, so that the process's signals go to another.
void block_all_signals();

}  // namespace forkd::emulated
