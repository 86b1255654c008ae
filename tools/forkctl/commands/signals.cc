#include "tools/forkctl/commands/signals.h"

#include <sys/signalfd.h>

#include <csignal>

#include "base/error.h"

namespace forkd::forkctl {

Fd take_signals(const std::vector<int>& numbers) {
  sigset_t signals;
  ::sigemptyset(&signals);
  for (const int number : numbers) ::sigaddset(&signals, number);
  // Under nohup a hang-up is ignored, and a signalfd would receive it all the same.
  struct sigaction hang_up{};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) ::sigaddset(&signals, SIGHUP);

  Fd fd(check(::signalfd(-1, &signals, SFD_CLOEXEC), "watch for signals"));
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  return fd;
}

int next_signal(const Fd& signals) {
  signalfd_siginfo info{};
  read_fully(signals.get(), std::as_writable_bytes(std::span(&info, 1)), "a signal");
  return static_cast<int>(info.ssi_signo);
}

}  // namespace forkd::forkctl
