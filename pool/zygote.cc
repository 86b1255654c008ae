#include "pool/zygote.h"

#include "base/file.h"
#include "base/install_paths.h"
#include "base/packet_socket.h"
#include "pool/vm_process.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"
#include "snapshot/store/regions.h"

namespace forkd::pool {

void Zygote::start() {
  auto [ours, theirs] = make_packet_socket_pair();
  const std::string program = sibling_program("forkd-vmm");
  std::vector arguments{program};
  if (own_cores_) arguments.emplace_back("--own-cores");
  arguments.insert(arguments.end(), cgroups_.enclosing_groups().begin(), cgroups_.enclosing_groups().end());
  // The daemon's environment may hold secrets, which have no place in a process that a guest might break into.
  process_.emplace(
      arguments,
      Child::Options{.descriptors = {{theirs.get(), 3}}, .own_process_group = true, .inherit_environment = false});
  theirs.reset();

  std::vector<char> buffer(max_vmm_message_bytes);
  const Packet packet = receive_packet(ours.get(), buffer, Wait::yes);
  proto::ZygoteReady ready;
  if (!ready.ParseFromArray(packet.bytes.data(), static_cast<int>(packet.bytes.size())) ||
      ready.protocol_version() != vmm_protocol_version) {
    fail(ErrorCode::unsupported, program, " did not start, or belongs to another version of forkd");
  }
  if (ready.has_error()) throw from_proto(ready.error());
  cgroups_.enter_zygote(process_->pid());
  host_ = std::move(ready);
  socket_ = std::move(ours);
}

void Zygote::wait_for_end() {
  if (process_) process_->wait_for(std::chrono::seconds(2));
  process_.reset();
}

SpawnedShell Zygote::spawn_shell(const proto::SpawnShell& request, const std::string& disk_folder) {
  if (!socket_) fail(ErrorCode::unavailable, "the daemon is stopping");
  SpawnedShell shell{.disk_writes = open_unnamed_file(disk_folder), .cgroup = cgroups_.create(request.shape())};
  Fd their_control, their_agent;
  std::tie(shell.control, their_control) = make_packet_socket_pair();
  std::tie(shell.agent, their_agent) = make_packet_socket_pair();
  const Fd cgroup_folder = shell.cgroup ? shell.cgroup->open() : Fd();
  // In the order that proto::SpawnShell gives.
  std::vector descriptors{their_control.get(), their_agent.get(), shell.disk_writes.get(), shell.control.get(),
                          shell.agent.get()};
  if (shell.cgroup) descriptors.push_back(cgroup_folder.get());

  const auto send = [&] { return send_packet(socket_.get(), request.SerializeAsString(), Wait::no, descriptors); };
  Transfer outcome = send();
  if (outcome == Transfer::closed) {
    start();
    outcome = send();
  }
  if (outcome != Transfer::done) fail(ErrorCode::unavailable, "forkd-vmm takes no requests for new VMs");

  shell.record.set_vmm_protocol_version(vmm_protocol_version);
  shell.record.set_region_plan_version(snapshot::region_plan_version);
  *shell.record.mutable_disk_writes() = identity_of(shell.disk_writes.get());
  *shell.record.mutable_control() = identity_of(shell.control.get());
  *shell.record.mutable_agent() = identity_of(shell.agent.get());
  if (shell.cgroup) shell.record.set_cgroup(shell.cgroup->name());
  return shell;
}

}  // namespace forkd::pool
