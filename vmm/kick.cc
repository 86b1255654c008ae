#include "vmm/kick.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"

namespace forkd::vmm {
namespace {

sigset_t kick_set() {
  sigset_t set;
  ::sigemptyset(&set);
  ::sigaddset(&set, kick_signal);
  return set;
}

}  // namespace

void block_kicks() {
  const sigset_t set = kick_set();
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
}

void kick(pid_t thread) {
  ::tgkill(::getpid(), thread, kick_signal);
}

void consume_kick() {
  const sigset_t set = kick_set();
  const timespec no_wait{};
  ::sigtimedwait(&set, nullptr, &no_wait);
}

void kick_on_activity(int socket) {
  const f_owner_ex owner{.type = F_OWNER_TID, .pid = ::gettid()};
  check(::fcntl(socket, F_SETOWN_EX, &owner), "take a socket's signals");
  check(::fcntl(socket, F_SETFL, O_ASYNC), "turn on a socket's signals");
}

}  // namespace forkd::vmm
