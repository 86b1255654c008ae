#pragma once

#include "tools/forkctl/commands/command_line.h"
#include "tools/forkctl/output/record.h"

namespace forkd::forkctl {

// The options that say how a sandbox is to be, as they were typed.
class SandboxFlags {
 public:
  explicit SandboxFlags(const CommandLine& line) : line_(line) {}

  void declare_labels(Command command, const char* description);
  void declare_environment(Command command);
  // Those that `update` takes too.
  void declare_changeable(Command command);
  void declare_all(Command command);

  Labels labels() const;
  std::vector<std::string> environment() const;
  proto::SandboxOptions options() const;
  proto::UpdateRequest changes() const;

 private:
  proto::VolumeMount volume_mount(const std::string& text) const;

  const CommandLine& line_;
  std::vector<std::string> labels_, environment_;
  std::vector<std::string> allow_, volumes_, writable_, hide_;
  std::string ttl_, on_timeout_, wait_, cpu_limit_, disk_quota_;
  bool audit_changes_ = false;
  bool no_defaults_ = false;
};

}  // namespace forkd::forkctl
