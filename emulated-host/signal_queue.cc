#include "emulated-host/signal_queue.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include "base/error.h"

namespace forkd::emulated {

SignalQueue::SignalQueue(std::initializer_list<int> signals) {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int number : signals) ::sigaddset(&set, number);
  fd_ = Fd(check(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "watch for signals"));
  ::pthread_sigmask(SIG_BLOCK, &set, &previous_mask_);
}

SignalQueue::~SignalQueue() {
  // A signal that is still queued would strike the moment that it is unblocked.
  while (take()) {
  }
  ::pthread_sigmask(SIG_SETMASK, &previous_mask_, nullptr);
}

std::optional<int> SignalQueue::take() {
  signalfd_siginfo info{};
  if (::read(fd_.get(), &info, sizeof info) != sizeof info) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

void block_all_signals() {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, nullptr);
}

}  // namespace forkd::emulated
