#include "pool/zygote.h"

#include "base/install_paths.h"
#include "base/packet_socket.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"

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

void Zygote::stop() {
  socket_.reset();
  if (process_) process_->wait_for(std::chrono::seconds(2));
  process_.reset();
}

void Zygote::spawn_shell(const proto::SpawnShell& request, std::span<const int> descriptors) {
  if (!socket_) fail(ErrorCode::unavailable, "the daemon is stopping");
  const auto send = [&] { return send_packet(socket_.get(), request.SerializeAsString(), Wait::no, descriptors); };
  Transfer outcome = send();
  if (outcome == Transfer::closed) {
    start();
    outcome = send();
  }
  if (outcome != Transfer::done) fail(ErrorCode::unavailable, "forkd-vmm takes no requests for new VMs");
}

}  // namespace forkd::pool
