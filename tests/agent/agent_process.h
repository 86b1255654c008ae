#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>

#include "tests/agent/host_end.h"
#include "tests/support/eventually.h"
#include "tests/support/temp_dir.h"

namespace forkd::test {

// The real agent in a child process, running real commands. What it would do to a guest's cgroup, clock, generator
// and identity goes to a journal instead. The workload counts as frozen unless `folder` holds a file named "stuck".
class AgentProcess {
 public:
  explicit AgentProcess(std::chrono::milliseconds freeze_limit = std::chrono::minutes(1));
  AgentProcess(const AgentProcess&) = delete;
  AgentProcess& operator=(const AgentProcess&) = delete;
  // Ends the agent, and all that its commands have left running.
  ~AgentProcess();

  // A shell command that runs in `folder` as the user who runs the tests.
  proto::Command script(std::string_view text) const;

  std::string journal() const;
  uint64_t peak_memory_bytes() const;
  size_t open_descriptors() const;

  const TempDir folder;

 private:
  Fd start(std::chrono::milliseconds freeze_limit);

  pid_t pid_ = -1;

 public:
  HostEnd host;
};

// True of a zombie too.
bool process_exists(pid_t pid);

}  // namespace forkd::test
