#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"

namespace forkd {

Fd open_pidfd(pid_t pid);
// Does nothing if the process has ended.
void signal_process(int pidfd, int signal);

// Owns a child process, which is killed and reaped on scope exit.
class Child {
 public:
  struct Descriptor {
    int parent;
    int child;
  };
  struct Options {
    std::vector<Descriptor> descriptors;   // The standard three are inherited unless they are named here.
    std::vector<std::string> environment;  // KEY=VALUE, on top of ours.
    bool own_process_group = false;        // Keeps the terminal's Ctrl-C away from it.
    bool inherit_environment = true;
  };

  // Searches PATH for arguments[0]. A missing program is ErrorCode::not_found.
  Child(const std::vector<std::string>& arguments, const Options& options);
  Child(Child&&) noexcept = default;
  Child& operator=(Child&&) = delete;
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }
  // Readable once the process has ended.
  int pidfd() const { return pidfd_.get(); }
  void signal(int number) const { signal_process(pidfd_.get(), number); }

  // The exit status as a shell gives it: 128 plus the number of a fatal signal.
  int wait();
  std::optional<int> wait_for(std::chrono::milliseconds limit);

 private:
  pid_t pid_ = -1;
  Fd pidfd_;
  std::optional<int> status_;
};

}  // namespace forkd
