#include "forkd/sandbox.h"

namespace forkd::daemon {

const std::shared_ptr<pool::Vm>& Sandbox::running_vm() const {
  if (removed) fail(ErrorCode::not_found, "sandbox ", id(), " was removed");
  if (description.state() == proto::Sandbox::PAUSED) {
    fail(ErrorCode::conflict, "sandbox ", id(), " is paused; resume it first");
  }
  if (!vm) fail(ErrorCode::guest_failed, "sandbox ", id(), " has ended: ", description.end_reason());
  return vm;
}

proto::Command Sandbox::complete(const proto::Command& command) const {
  const proto::CommandDefaults& defaults = base->description().defaults();
  proto::Command completed;
  *completed.mutable_env() = defaults.env();
  completed.mutable_env()->MergeFrom(options.env());
  completed.set_user(defaults.user());
  completed.set_workdir(defaults.workdir());
  completed.MergeFrom(command);
  return completed;
}

void check_environment(const google::protobuf::RepeatedPtrField<std::string>& variables) {
  for (const std::string& variable : variables) {
    const size_t equals = variable.find('=');
    // The message leaves the value out, since it may be a secret.
    if (equals == 0 || equals == std::string::npos || variable.find('\0') != std::string::npos) {
      fail(ErrorCode::invalid_argument, "each environment variable must be KEY=VALUE, without a NUL");
    }
  }
}

void check_options(const proto::SandboxOptions& options) {
  constexpr size_t max_option_bytes = 32 * kib;
  if (options.ByteSizeLong() > max_option_bytes) {
    fail(ErrorCode::invalid_argument, "a sandbox's labels and environment must fit in ", format_size(max_option_bytes));
  }
  if (options.labels().contains("")) fail(ErrorCode::invalid_argument, "a label needs a key");
  check_environment(options.env());
}

}  // namespace forkd::daemon
