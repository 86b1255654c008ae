#include "vmm/kick.h"

#include <fcntl.h>
#include <unistd.h>

#include <ctime>

#include "base/error.h"

namespace forkd::vmm {
namespace {

sigset_t kick_set() {
  sigset_t set;
  ::sigemptyset(&set);
  ::sigaddset(&set, kick_signal);
  return set;
}

timespec timespec_of(std::chrono::nanoseconds time) {
  return {.tv_sec = time.count() / std::nano::den, .tv_nsec = time.count() % std::nano::den};
}

}  // namespace

void block_kicks() {
  const sigset_t set = kick_set();
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
}

void kick(pid_t thread) {
  ::tgkill(::getpid(), thread, kick_signal);
}

Kick consume_kick(std::chrono::nanoseconds patience) {
  const sigset_t set = kick_set();
  const timespec limit = timespec_of(patience);
  siginfo_t signal{};
  if (::sigtimedwait(&set, &signal, &limit) < 0) return Kick::none;
  return signal.si_code == SI_TIMER ? Kick::cpu_tick : Kick::other;
}

void kick_on_activity(int socket) {
  const f_owner_ex owner{.type = F_OWNER_TID, .pid = ::gettid()};
  check(::fcntl(socket, F_SETOWN_EX, &owner), "take a socket's signals");
  check(::fcntl(socket, F_SETFL, O_ASYNC), "turn on a socket's signals");
}

void kick_on_cpu_time(std::chrono::nanoseconds first, std::chrono::nanoseconds period) {
  sigevent event{.sigev_signo = kick_signal, .sigev_notify = SIGEV_THREAD_ID};
  event._sigev_un._tid = ::gettid();  // NOLINT(cppcoreguidelines-pro-type-union-access)
  timer_t timer{};
  check(::timer_create(CLOCK_PROCESS_CPUTIME_ID, &event, &timer), "make a timer");
  const itimerspec times{.it_interval = timespec_of(period), .it_value = timespec_of(first)};
  check(::timer_settime(timer, 0, &times, nullptr), "start a timer");
}

}  // namespace forkd::vmm
