#pragma once

#include <map>
#include <memory>

#include "base/async/semaphore.h"
#include "forkd/host/gate.h"
#include "forkd/volumes/attachment.h"
#include "pool/launcher.h"

namespace forkd::daemon {

// A VM in a client's hands.
struct Sandbox {
  explicit Sandbox(Tenant& its_tenant) : tenant(its_tenant) { description.set_tenant(tenant.name); }

  const std::string& id() const { return description.id(); }
  proto::Sandbox::State state() const { return description.state(); }
  // Throws unless the sandbox is running.
  const std::shared_ptr<pool::Vm>& running_vm() const;
  bool has_timed_out() const;
  // What it holds while it runs.
  pool::Holding residence_holding() const;
  // Puts the snapshot's defaults and the sandbox's variables under a client's command.
  proto::Command complete(const proto::Command& command) const;
  void note_usage(const pool::Usage& usage);
  // Measures it now, if it has a VM.
  void measure();
  // The most that a pause would store, by the last measurement. It must be running.
  uint64_t pause_bytes() const;
  // Sets what its description says that it waits for.
  void describe_wait();
  proto::SandboxRecord record() const;

  Tenant& tenant;
  proto::Sandbox description;
  proto::SandboxOptions options;  // Without the labels, which the description has.
  proto::Origin origin;
  std::map<uint16_t, uint16_t> published_ports;  // The host's port, by the guest's.
  uint64_t owner = 0;                            // The connection whose end removes it, if any.
  Reservation existence;
  volumes::Attachment volumes;

  // While it runs.
  Reservation residence;
  std::shared_ptr<pool::Vm> vm;
  pool::SnapshotPtr base;                      // What the VM started from.
  std::optional<Clock::time_point> requested;  // If this VM is the one that the request made.
  Clock::time_point last_active = Clock::now();
  std::chrono::milliseconds cpu_accounted{0};  // The part of its CPU time that `last_active` reflects.
  bool halted = false;        // Its vCPUs stand still for a pause, which is under way or has to be tried again.
  std::string pause_problem;  // Why it has to.
  bool disk_held = false;     // Its VMM lets its disk grow no further.

  bool unready = false;            // As in SandboxRecord, while it is halted or paused.
  std::string paused_snapshot_id;  // While a pin in the store keeps it.
  std::string last_console;        // Once its VM has gone.
  bool pausing = false;
  bool removed = false;
  // Held to capture, pause, resume or remove it.
  Semaphore turn{1};
  // While a pause that cannot wait is in line for the turn, those ahead of it fail with this.
  std::optional<Error> gives_way;
  Semaphore resumers{1};
  Semaphore tracers{1};
};

using SandboxPtr = std::shared_ptr<Sandbox>;

constexpr uint32_t sandbox_record_version = 1;
constexpr pool::Holding one_sandbox{.sandboxes = 1};

std::chrono::milliseconds checked_wait(uint64_t wait_ms);
// In Unix nanoseconds, or zero without a timeout.
uint64_t expiry_from_now(const proto::SandboxOptions& options);
void limit_cpu(const pool::Vm& vm, const proto::SandboxOptions& options, uint32_t vcpus);

}  // namespace forkd::daemon
