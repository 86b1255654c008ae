#include "forkd/sandbox/disk_pressure.h"

#include <spdlog/spdlog.h>

#include <set>

#include "base/file.h"

namespace forkd::daemon {
namespace {

Task<> tell_vmm(std::shared_ptr<pool::Vm> vm, bool held) {
  proto::VmmRequest request;
  request.mutable_hold_disk()->set_held(held);
  try {
    co_await vm->ask(std::move(request));
  } catch (const Error& error) {
    if (!vm->stop_reason()) spdlog::warn("cannot hold or release the disk of process {}: {}", vm->pid(), error.what());
  }
}

// A sound VMM's file has at most two slots for each block.
void stop_if_broken_into(pool::Vm& vm, uint64_t disk_bytes) {
  if (vm.stop_reason() || file_size(vm.disk_writes()->get()) <= 2 * disk_bytes) return;
  vm.stop(Error(ErrorCode::guest_failed, "its VMM wrote more than its disk can hold"));
}

}  // namespace

void press_on_writers(const Executor& executor, const SandboxTable& table, const pool::Capacity& capacity) {
  std::map<const Tenant*, uint64_t> written;
  uint64_t all_written = 0;
  std::vector<SandboxPtr> concerned;
  for (const auto& [id, sandbox] : table.living()) {
    if (sandbox->state() != proto::Sandbox::RUNNING || !sandbox->vm) continue;
    if (!capacity.disk_is_short() && !sandbox->disk_held) continue;
    const uint64_t bytes = sandbox->description.written_disk_bytes() + sandbox->volumes.copied_bytes();
    written[&sandbox->tenant] += bytes;
    all_written += bytes;
    concerned.push_back(sandbox);
  }

  std::set<std::string> newly_held;
  for (const SandboxPtr& sandbox : concerned) {
    const auto vm = sandbox->vm;
    const bool held = capacity.holds_disks(written.at(&sandbox->tenant), all_written / written.size());
    if (std::exchange(sandbox->disk_held, held) != held) {
      if (held) newly_held.insert(sandbox->tenant.name);
      sandbox->describe_wait();
      spawn(executor, tell_vmm(vm, held));
    }
    if (held) stop_if_broken_into(*vm, sandbox->description.disk_bytes());
  }
  for (const std::string& tenant : newly_held) {
    spdlog::warn("the disk is short: the guests of tenant {} wait before they write more", tenant);
  }
}

}  // namespace forkd::daemon
