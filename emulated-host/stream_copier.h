#pragma once

#include <thread>
#include <vector>

#include "base/fd.h"

namespace forkd::emulated {

// Puts a pipe and a thread between the relay and each standard stream. Those are shared with other processes, so the
// relay may not make them non-blocking itself.
//
// The destructor waits until the returned descriptors have been closed and all output is written.
class StreamCopier {
 public:
  // Returns a descriptor from which the contents of `source` can be read.
  Fd reader_of(int source);
  // Returns a descriptor whose contents go to `sink`.
  Fd writer_to(int sink);

 private:
  std::vector<std::jthread> threads_;
};

}  // namespace forkd::emulated
