#pragma once

#include "forkd/sandbox.h"

// What the daemon asks of a guest's agent for the sandbox's volumes and boundaries.
namespace forkd::daemon {

bool has_workspace(const proto::SandboxOptions& options);
void check_workspace(const proto::SandboxOptions& options);

// Attaches and mounts the volumes, and sets the boundaries.
Task<> prepare_workspace(pool::Vm& vm, const proto::SandboxOptions& options, const volumes::Attachment& volumes);

enum class Flush : uint8_t { before_pause, before_end };
// Freezes the guest's processes, and has it write out what they left in its caches. A guest cannot be made to, so this
// returns what went wrong, or nothing.
Task<std::string> flush_volumes(std::shared_ptr<pool::Vm> vm, Flush when);

}  // namespace forkd::daemon
