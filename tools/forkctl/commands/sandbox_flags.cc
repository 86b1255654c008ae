#include "tools/forkctl/commands/sandbox_flags.h"

#include <cmath>

#include "base/number.h"
#include "base/units.h"
#include "proto/wire_limits.h"

namespace forkd::forkctl {

void SandboxFlags::declare_labels(Command command, const char* description) {
  command.option("--label", "K=V", labels_, description).plain_text();
}

void SandboxFlags::declare_environment(Command command) {
  command.option("-e,--env", "K=V", environment_, "Set a variable; K alone passes on its value here");
}

void SandboxFlags::declare_changeable(Command command) {
  declare_labels(command, "A label for the sandbox");
  command.option("--allow", "HOST[:PORT]", allow_, "Let it connect to a name, *.name, address or CIDR").plain_text();
  command.option("--ttl", "TIME", ttl_, "End the sandbox this long from now, as in 1h; 0 means never").not_empty();
  command.option("--on-timeout", "remove|pause", on_timeout_, "What happens then (default: remove)").not_empty();
  command.option("--cpu-limit", "CPUS", cpu_limit_, "A cap on its CPU time, as in 0.5; 0 means none").not_empty();
}

void SandboxFlags::declare_all(Command command) {
  declare_changeable(command);
  declare_environment(command);
  command.flag("--audit-changes", audit_changes_, "Note the paths that it changes in the audit log");
  command.option("--wait", "TIME", wait_, "How long to wait for room and for volumes (default: not at all)")
      .not_empty();
  command.option("--volume", "NAME:PATH[:ro]", volumes_, "Mount a volume; with :ro, share it and only read");
  command.option("--writable", "PATH", writable_, "Make all but these paths read-only to its commands");
  command.option("--hide", "PATH", hide_, "Keep its commands from reading a file or folder");
  command.option("--disk-quota", "SIZE", disk_quota_, "How much it may add to its disk, as in 2G").not_empty();
  command.flag("--no-defaults", no_defaults_, "Ignore the limits and policy that the snapshot's recipe gives");
}

proto::VolumeMount SandboxFlags::volume_mount(const std::string& text) const {
  const size_t colon = text.find(':');
  const std::string name = text.substr(0, colon);
  std::string path = colon == std::string::npos ? "" : text.substr(colon + 1);
  proto::VolumeMount mount;
  mount.set_read_only(path.ends_with(":ro"));
  if (mount.read_only() || path.ends_with(":rw")) path.resize(path.rfind(':'));
  // A mistyped :ro must not become part of the path of a writable volume.
  if (name.empty() || name != printable(name) || path.empty() || path.find(':') != std::string::npos) {
    line_.fail_usage(cat("--volume takes NAME:PATH or NAME:PATH:ro, not '", printable(text), "'"));
  }
  if (name.find('/') != std::string::npos) {
    line_.fail_usage("--volume takes a volume's name, not a folder of the host; `forkctl cp` copies files in");
  }
  mount.set_name(name);
  mount.set_path(path);
  return mount;
}

Labels SandboxFlags::labels() const {
  Labels parsed;
  for (const std::string& label : labels_) {
    const size_t equals = label.find('=');
    if (equals == 0 || equals == std::string::npos) line_.fail_usage(cat("--label takes KEY=VALUE, not '", label, "'"));
    parsed[label.substr(0, equals)] = label.substr(equals + 1);
  }
  return parsed;
}

std::vector<std::string> SandboxFlags::environment() const {
  std::vector<std::string> variables;
  for (const std::string& variable : environment_) {
    if (variable.empty() || variable.starts_with('='))
      line_.fail_usage(cat("-e takes KEY=VALUE, not '", variable, "'"));
    if (variable.find('=') != std::string::npos) {
      variables.push_back(variable);
    } else if (const char* value = std::getenv(variable.c_str())) {
      variables.push_back(cat(variable, "=", value));
    }
  }
  return variables;
}

proto::UpdateRequest SandboxFlags::changes() const {
  proto::UpdateRequest request;
  for (const auto& [key, value] : labels()) (*request.mutable_labels())[key] = value;
  for (const std::string& rule : allow_) request.mutable_allow()->add_rules(rule);
  if (!ttl_.empty()) request.set_ttl_ms(parse_duration(ttl_).count());
  if (!on_timeout_.empty()) {
    if (on_timeout_ != "remove" && on_timeout_ != "pause") line_.fail_usage("--on-timeout takes remove or pause");
    request.set_on_timeout(on_timeout_ == "pause" ? proto::ON_TIMEOUT_PAUSE : proto::ON_TIMEOUT_REMOVE);
  }
  if (!cpu_limit_.empty()) {
    const double cpus = parse_number<double>(cpu_limit_, 0, max_vcpus).value_or(-1);
    if (cpus < 0) {
      line_.fail_usage(cat("--cpu-limit takes a number from 0 to ", max_vcpus, ", not '", cpu_limit_, "'"));
    }
    request.set_cpu_millis(static_cast<uint32_t>(std::ceil(cpus * std::milli::den)));
  }
  return request;
}

proto::SandboxOptions SandboxFlags::options() const {
  const proto::UpdateRequest changeable = changes();
  proto::SandboxOptions result;
  *result.mutable_labels() = changeable.labels();
  *result.mutable_allow() = changeable.allow().rules();
  result.set_audit_changes(audit_changes_);
  if (changeable.has_ttl_ms()) result.set_ttl_ms(changeable.ttl_ms());
  result.set_on_timeout(changeable.on_timeout());
  if (changeable.has_cpu_millis()) result.set_cpu_millis(changeable.cpu_millis());
  for (const std::string& variable : environment()) result.add_env(variable);
  for (const std::string& text : volumes_) *result.add_volumes() = volume_mount(text);
  result.mutable_writable()->Add(writable_.begin(), writable_.end());
  result.mutable_hide()->Add(hide_.begin(), hide_.end());
  if (!disk_quota_.empty()) result.set_disk_quota_bytes(parse_size(disk_quota_));
  result.set_no_defaults(no_defaults_);
  if (!wait_.empty()) result.set_wait_ms(parse_duration(wait_).count());
  return result;
}

}  // namespace forkd::forkctl
