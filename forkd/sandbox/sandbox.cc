#include "forkd/sandbox/sandbox.h"

#include "forkd/relay/command_relay.h"
#include "forkd/sandbox/workspace.h"
#include "pool/guest_command.h"

namespace forkd::daemon {

const std::shared_ptr<pool::Vm>& Sandbox::running_vm() const {
  if (state() == proto::Sandbox::ENDED) {
    fail(description.cause() == proto::Sandbox::FAILURE ? ErrorCode::guest_failed : ErrorCode::not_found, "sandbox ",
         id(), " has ended: ", description.end_reason());
  }
  if (removed) fail(ErrorCode::not_found, "sandbox ", id(), " is being removed");
  if (state() == proto::Sandbox::PAUSED) fail(ErrorCode::conflict, "sandbox ", id(), " is paused; resume it first");
  vm->throw_if_stopped();
  return vm;
}

bool Sandbox::has_timed_out() const {
  return description.expires_unix_ns() != 0 && description.expires_unix_ns() <= unix_time_ns();
}

pool::Holding Sandbox::residence_holding() const {
  return {.running = 1, .vcpus = description.vcpus(), .memory_bytes = description.memory_bytes()};
}

void Sandbox::note_usage(const pool::Usage& usage) {
  description.set_private_memory_bytes(usage.private_bytes);
  description.set_written_disk_bytes(usage.disk_bytes);
  description.set_cpu_ms(usage.cpu.count());
}

void Sandbox::measure() {
  if (vm && !vm->stop_reason()) note_usage(pool::measure_usage(vm->pid(), vm->disk_writes()->get()));
}

uint64_t Sandbox::pause_bytes() const {
  // The VMM's own memory is not stored, and stands in for the machine's state and for what the indices grow by.
  uint64_t bytes = description.private_memory_bytes() + description.written_disk_bytes();
  for (const snapshot::Space space : {snapshot::Space::memory, snapshot::Space::disk}) {
    bytes += base->index(space).chunks.size_bytes() + base->index(space).extents.size_bytes();
  }
  return bytes;
}

void Sandbox::describe_wait() {
  if (!pause_problem.empty()) {
    description.set_waits_for("its time ran out, and it stands frozen until it can be paused: " + pause_problem);
  } else {
    description.set_waits_for(disk_held ? "its disk cannot grow until the host has more room" : "");
  }
}

proto::SandboxRecord Sandbox::record() const {
  proto::SandboxRecord stored;
  stored.set_version(sandbox_record_version);
  *stored.mutable_sandbox() = description;
  stored.mutable_sandbox()->clear_waits_for();
  *stored.mutable_options() = options;
  stored.set_unready(unready);
  *stored.mutable_origin() = origin;
  for (const auto& [guest, host] : published_ports) (*stored.mutable_published_ports())[guest] = host;
  return stored;
}

proto::Command Sandbox::complete(const proto::Command& command) const {
  proto::Command completed = pool::default_command(base->description());
  completed.mutable_env()->MergeFrom(options.env());
  completed.MergeFrom(command);
  return completed;
}

std::chrono::milliseconds checked_wait(uint64_t wait_ms) {
  constexpr std::chrono::milliseconds longest = std::chrono::hours(24);
  if (std::cmp_greater(wait_ms, longest.count())) fail(ErrorCode::invalid_argument, "a wait is at most 24 hours");
  return std::chrono::milliseconds(wait_ms);
}

void check_options(const proto::SandboxOptions& options, const pool::Cgroups& cgroups) {
  constexpr size_t max_option_bytes = 32 * kib;
  constexpr std::chrono::milliseconds longest_ttl = std::chrono::years(10);
  constexpr uint32_t least_cpu_millis = 10;
  if (options.ByteSizeLong() > max_option_bytes) {
    fail(ErrorCode::invalid_argument, "a sandbox's labels and environment must fit in ", format_size(max_option_bytes));
  }
  if (options.labels().contains("")) fail(ErrorCode::invalid_argument, "a label needs a key");
  if (constexpr int most_rules = 256; options.allow_size() > most_rules) {
    fail(ErrorCode::invalid_argument, "an allowlist has at most ", most_rules, " rules");
  }
  check_environment(options.env());
  if (std::cmp_greater(options.ttl_ms(), longest_ttl.count()))
    fail(ErrorCode::invalid_argument, "a TTL is at most 10 years");
  checked_wait(options.wait_ms());
  check_workspace(options);
  if (!proto::OnTimeout_IsValid(options.on_timeout()))
    fail(ErrorCode::unsupported, "this daemon knows no such `on_timeout`");
  if (options.cpu_millis() == 0) return;
  if (options.cpu_millis() < least_cpu_millis) fail(ErrorCode::invalid_argument, "a CPU limit is at least 0.01");
  if (!cgroups.problem().empty())
    fail(ErrorCode::unsupported, "this host cannot limit a sandbox's CPU: ", cgroups.problem());
}

void describe_options(const proto::SandboxOptions& options, proto::Sandbox& description) {
  description.set_on_timeout(options.on_timeout());
  description.set_public_ports(options.public_ports());
  description.set_resume_on_use(options.resume_on_use());
  *description.mutable_allow() = options.allow();
  *description.mutable_volumes() = options.volumes();
  *description.mutable_writable() = options.writable();
  *description.mutable_hide() = options.hide();
  description.set_disk_quota_bytes(options.disk_quota_bytes());
}

uint64_t expiry_from_now(const proto::SandboxOptions& options) {
  const std::chrono::nanoseconds ttl = std::chrono::milliseconds(options.ttl_ms());
  return options.ttl_ms() == 0 ? 0 : unix_time_ns() + ttl.count();
}

void limit_cpu(const pool::Vm& vm, const proto::SandboxOptions& options, uint32_t vcpus) {
  const uint32_t most = pool::default_cpu_millis(vcpus);
  if (const pool::VmCgroup* cgroup = vm.cgroup()) {
    cgroup->limit_cpu(options.cpu_millis() == 0 ? most : std::min(options.cpu_millis(), most));
  }
}

}  // namespace forkd::daemon
