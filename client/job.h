#pragma once

#include "client/exec.h"
#include "client/open_call.h"

namespace forkd::client {

// A new sandbox and its first command, in one call. The sandbox stays after the command, however that ends. A job that
// is destroyed before finish() cancels its command.
class Job {
 public:
  // Returns once the sandbox exists, when the command is on its way. For input, set the command's `open_stdin`.
  Job(Connection& connection, const std::string& snapshot, const proto::SandboxOptions& options,
      const proto::Command& command);

  const proto::Sandbox& sandbox() const { return sandbox_; }
  // Goes on as exec() does. Call it once.
  proto::Exit finish(const ExecStreams& streams = {});

 private:
  Connection& connection_;
  OpenCall call_;
  proto::Sandbox sandbox_;
};

}  // namespace forkd::client
