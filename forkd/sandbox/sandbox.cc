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
