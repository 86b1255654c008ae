#pragma once

#include <memory>

#include "pool/launcher.h"

namespace forkd::daemon {

// A VM in a client's hands.
struct Sandbox {
  const std::string& id() const { return description.id(); }
  // Throws unless the sandbox is running.
  const std::shared_ptr<pool::Vm>& running_vm() const;
  // Puts the snapshot's defaults and the sandbox's variables under a client's command.
  proto::Command complete(const proto::Command& command) const;

  proto::Sandbox description;
  proto::SandboxOptions options;  // Without the labels, which the description has.
  uint64_t owner = 0;             // The connection whose end removes it, if any.

  // While it runs.
  std::shared_ptr<pool::Vm> vm;
  pool::SnapshotPtr base;  // What the VM started from.

  std::string paused_snapshot_id;  // While a pin in the store keeps it.
  std::string last_console;        // Once its VM has gone.
  bool removed = false;
  // Held to capture, pause, resume or remove it.
  Turnstile turn{1};
};

using SandboxPtr = std::shared_ptr<Sandbox>;

// Throws if the options are malformed or too large.
void check_options(const proto::SandboxOptions& options);
void check_environment(const google::protobuf::RepeatedPtrField<std::string>& variables);

}  // namespace forkd::daemon
