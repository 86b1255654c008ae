#include "base/child.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <memory>

#include "base/error.h"

namespace forkd {
namespace {

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const auto& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> environment_with(const std::vector<std::string>& additions) {
  std::vector<std::string> all = additions;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto key = text.substr(0, text.find('=') + 1);
    if (std::ranges::none_of(additions, [&](const auto& added) { return added.starts_with(key); })) {
      all.emplace_back(text);
    }
  }
  return all;
}

}  // namespace

Fd open_pidfd(pid_t pid) {
  return Fd(static_cast<int>(check(::syscall(SYS_pidfd_open, pid, 0), "watch process ", pid)));
}

void signal_process(int pidfd, int signal) {
  ::syscall(SYS_pidfd_send_signal, pidfd, signal, nullptr, 0);
}

Child::Child(const std::vector<std::string>& arguments, const Options& options) {
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  const std::unique_ptr<posix_spawn_file_actions_t, int (*)(posix_spawn_file_actions_t*)> actions_owner(
      &actions, ::posix_spawn_file_actions_destroy);

  // Copies above every target keep one dup2 from overwriting the source of the next.
  int above_targets = 0;
  for (const auto& descriptor : options.descriptors) above_targets = std::max(above_targets, descriptor.child + 1);
  std::vector<Fd> copies;
  for (const auto& descriptor : options.descriptors) {
    copies.emplace_back(check(::fcntl(descriptor.parent, F_DUPFD_CLOEXEC, above_targets), "duplicate a descriptor"));
    ::posix_spawn_file_actions_adddup2(&actions, copies.back().get(), descriptor.child);
  }

  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t signals;
  ::sigemptyset(&signals);
  ::posix_spawnattr_setsigmask(&attributes, &signals);
  ::sigfillset(&signals);
  ::posix_spawnattr_setsigdefault(&attributes, &signals);
  const int group = options.own_process_group ? POSIX_SPAWN_SETPGROUP : 0;
  ::posix_spawnattr_setflags(&attributes, static_cast<short>(POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | group));

  const auto environment = options.inherit_environment ? environment_with(options.environment) : options.environment;
  const int result = ::posix_spawnp(&pid_, arguments.at(0).c_str(), &actions, &attributes, c_strings(arguments).data(),
                                    c_strings(environment).data());
  ::posix_spawnattr_destroy(&attributes);
  if (result == ENOENT) fail(ErrorCode::not_found, "cannot start ", arguments[0], ": it is not installed");
  if (result != 0) fail_errno(result, cat("start ", arguments[0]));
  try {
    pidfd_ = open_pidfd(pid_);
  } catch (...) {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
    throw;
  }
}

Child::~Child() {
  if (!pidfd_ || status_) return;
  signal(SIGKILL);
  retry_interrupted([&] { return ::waitpid(pid_, nullptr, 0); });
}

int Child::wait() {
  if (!status_) {
    int status = 0;
    check(retry_interrupted([&] { return ::waitpid(pid_, &status, 0); }), "wait for process ", pid_);
    constexpr int signal_base = 128;
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : signal_base + WTERMSIG(status);
  }
  return *status_;
}

std::optional<int> Child::wait_for(std::chrono::milliseconds limit) {
  pollfd ended{.fd = pidfd_.get(), .events = POLLIN};
  const int ready = retry_interrupted([&] { return ::poll(&ended, 1, static_cast<int>(limit.count())); });
  if (check(ready, "wait for process ", pid_) == 0) return std::nullopt;
  return wait();
}

}  // namespace forkd
