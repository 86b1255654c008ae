#include "guest-init/runtime/reaper.h"

#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"

namespace forkd::guest {
namespace {

// A fork bomb makes orphans as fast as they are reaped, and must not keep the loop from other work.
constexpr int max_reaped_per_turn = 64;

Fd open_child_signals() {
  sigset_t signals;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGCHLD);
  check(::sigprocmask(SIG_BLOCK, &signals, nullptr), "block SIGCHLD");
  return Fd(check(::signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC), "create a signalfd"));
}

}  // namespace

Reaper::Reaper(EventLoop& loop)
    : signals_(open_child_signals()),
      watch_(loop, Watch::For::reading, [this] { reap(); }),
      next_turn_(loop, [this] { reap(); }) {
  watch_.start(signals_.get());
}

void Reaper::reap() {
  // SIGCHLD does not queue, so one read clears it. Clearing it first loses no child that ends in between.
  signalfd_siginfo signal{};
  [[maybe_unused]] const ssize_t size = ::read(signals_.get(), &signal, sizeof signal);

  next_turn_.start({});
  for (int count = 0; count < max_reaped_per_turn; ++count) {
    int status = 0;
    const pid_t pid = ::waitpid(-1, &status, WNOHANG);
    if (pid <= 0) {
      next_turn_.stop();
      return;
    }
    if (const auto entry = expected_.extract(pid)) entry.mapped()(status);
  }
}

}  // namespace forkd::guest
