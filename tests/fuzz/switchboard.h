#pragma once

#include <deque>
#include <map>

#include "forkd/rpc/connection.h"
#include "pool/vm.h"
#include "tests/fuzz/peer.h"

namespace forkd::fuzz {

// The daemon's connection, relays, flows and capture, between one client and one VM. The harness plays the client, the
// agent and the VMM over socket pairs, and this checks all that each of them receives.
class Switchboard final : daemon::Service {
 public:
  static constexpr std::string_view sandbox_id = "00000000000000aa";

  Switchboard();

  // Each returns once the daemon has done all that it can.
  void client_sends(std::string_view bytes);
  void agent_sends(std::string_view packet);
  void vmm_sends(std::string_view packet, bool with_descriptor = false);
  // Answers the last Save, if there was one.
  void vmm_saves(std::string_view saved_vm);
  // On each of the guest's connections.
  void servers_send(size_t bytes);

  bool client_is_connected() const { return !client_.ended; }
  bool client_is_between_frames() const { return sent_.empty(); }
  size_t open_calls(uint64_t id) { return open_calls_[id]; }
  const std::optional<Error>& stop_reason() const { return vm_->stop_reason(); }

  // Ends the connection and the VM, after which nothing may be left waiting.
  void finish();

  std::deque<proto::HostMessage> for_agent;

 private:
  Task<> serve(daemon::CallPtr call, proto::Request request) override;
  void disconnected(uint64_t /*connection_number*/) override {}

  void settle();
  bool read_packets();
  void check_reply(const std::string& frame);

  asio::io_context loop_{1};
  Peer client_;
  std::string sent_;  // The start of a frame.
  std::map<uint64_t, size_t> open_calls_;
  std::atomic<size_t> connections_ = 0;

  Fd agent_;
  Fd vmm_;
  Fd state_file_;
  bool vmm_has_spoken_ = false;
  bool capturing_ = false;
  bool worker_in_use_ = false;
  std::deque<Peer> servers_;
  std::shared_ptr<pool::Vm> vm_;
};

}  // namespace forkd::fuzz
