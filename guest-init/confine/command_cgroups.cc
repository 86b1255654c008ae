#include "guest-init/confine/command_cgroups.h"

#include <fcntl.h>
#include <linux/sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/error.h"

namespace forkd::guest {
namespace {

constexpr size_t max_empty_leaves = 4;

// Unlike a move after the fork, this takes no global lock and waits for no RCU grace period.
pid_t fork_into(int cgroup) {
  clone_args arguments{.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = static_cast<uint64_t>(cgroup)};
  return static_cast<pid_t>(::syscall(SYS_clone3, &arguments, sizeof arguments));
}

// A cgroup that a command has removed counts as empty.
bool is_empty(const Fd& events) {
  std::array<char, 64> text{};
  if (::pread(events.get(), text.data(), text.size(), 0) < 0) return errno == ENODEV;
  return std::string_view(text.data(), text.size()).starts_with("populated 0");
}

}  // namespace

class CommandCgroups::Tree final : public ProcessTree {
 public:
  Tree(CommandCgroups& owner, Leaf leaf) : owner_(owner), leaf_(std::move(leaf)) {}
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;
  ~Tree() override { owner_.left_.push_back(std::move(leaf_)); }

  void kill() override {
    // Some kernels kill each process that is later forked into this cgroup, so it is not used again.
    leaf_.killed = true;
    // It is missing if the command has left the cgroup and removed it.
    const Fd file(::openat(leaf_.folder.get(), "cgroup.kill", O_WRONLY | O_CLOEXEC));
    [[maybe_unused]] const ssize_t written = ::write(file.get(), "1", 1);
  }

 private:
  CommandCgroups& owner_;
  Leaf leaf_;
};

Workload::Forked CommandCgroups::fork() {
  Leaf leaf = take();
  pid_t pid = fork_into(leaf.folder.get());
  if (pid < 0 && errno != EAGAIN && errno != ENOMEM) {
    // A command has removed the leaf, or made it an inner node, which can hold no process.
    leaf = make();
    pid = fork_into(leaf.folder.get());
  }
  if (pid == 0) return {.pid = 0};
  const int cause = errno;
  auto tree = std::make_unique<Tree>(*this, std::move(leaf));
  if (pid > 0) return {.pid = pid, .tree = std::move(tree)};
  if (cause != EAGAIN) fail_errno(cause, "start a process");
  fail(ErrorCode::exhausted, "cannot start a command, because the sandbox has as many processes as it can hold");
}

void CommandCgroups::collect() {
  std::vector<Leaf> populated;
  // Each clone's first command then ends without an allocation.
  populated.reserve(left_.size() + 1);
  for (Leaf& leaf : left_) {
    if (!is_empty(leaf.events)) {
      populated.push_back(std::move(leaf));
    } else if (leaf.killed || empty_.size() == max_empty_leaves) {
      remove(leaf);
    } else {
      empty_.push_back(std::move(leaf));
    }
  }
  left_ = std::move(populated);
}

CommandCgroups::Leaf CommandCgroups::take() {
  // Most commands leave nothing running, so the last command's cgroup will usually do.
  const bool last_will_do = empty_.empty() && !left_.empty() && !left_.back().killed && is_empty(left_.back().events);
  if (!last_will_do && empty_.empty()) collect();
  std::vector<Leaf>& source = last_will_do ? left_ : empty_;
  if (source.empty()) return make();
  Leaf leaf = std::move(source.back());
  source.pop_back();
  return leaf;
}

CommandCgroups::Leaf CommandCgroups::make() {
  for (;;) {
    std::string name = ++made_ == 1 ? "commands" : cat("commands-", made_);
    if (::mkdirat(parent_, name.c_str(), 0755) < 0) {
      if (errno != EEXIST) fail_errno(errno, "create a cgroup for a command");
      continue;
    }
    Fd folder(check(::openat(parent_, name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), "open the cgroup ", name));
    Fd events(check(::openat(folder.get(), "cgroup.events", O_RDONLY | O_CLOEXEC), "open the events of ", name));
    return {.name = std::move(name), .folder = std::move(folder), .events = std::move(events)};
  }
}

// The removal fails for a cgroup in which a command has made cgroups of its own, and that one stays.
void CommandCgroups::remove(const Leaf& leaf) const {
  ::unlinkat(parent_, leaf.name.c_str(), AT_REMOVEDIR);
}

}  // namespace forkd::guest
