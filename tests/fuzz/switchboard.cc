#include "tests/fuzz/switchboard.h"

#include <sys/eventfd.h>

#include <future>

#include "base/async/workers.h"
#include "base/file.h"
#include "forkd/network/flow.h"
#include "forkd/relay/command_relay.h"
#include "forkd/relay/file_relay.h"
#include "forkd/rpc/call_table.h"
#include "pool/capture.h"
#include "pool/guest_command.h"
#include "snapshot/store/snapshot_writer.h"
#include "tests/support/temp_dir.h"

namespace forkd::fuzz {
namespace {

// What all runs share.
struct Backdrop {
  Backdrop() {
    proto::SnapshotDescription description;
    description.mutable_shape()->set_memory_bytes(mib);
    description.set_disk_bytes(mib);
    description.set_machine_state("state");
    base = snapshot::SnapshotWriter(store, nullptr).finish(description);
  }

  test::TempDir folder;
  snapshot::Store store{folder.path()};
  pool::SnapshotPtr base;
  Fd disk_writes = make_sealed_file("disk-writes", std::string(4 * page_bytes, 'd'));
  Workers workers{1};
};

Backdrop& backdrop() {
  static Backdrop shared;
  return shared;
}

Task<> await_ready(std::shared_ptr<pool::Vm> vm) {
  co_await vm->console();
}

// There is one worker, which takes jobs in order.
void wait_for_worker() {
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> done = reached->get_future();
  backdrop().workers.discard({nullptr, [reached](void*) { reached->set_value(); }});
  done.wait();
}

}  // namespace

Switchboard::Switchboard() {
  const Executor executor = loop_.get_executor();
  auto [control, vmm_end] = make_packet_socket_pair();
  auto [agent, agent_end] = make_packet_socket_pair();
  vmm_ = std::move(vmm_end);
  agent_ = std::move(agent_end);
  vm_ = std::make_shared<pool::Vm>(executor, backdrop().workers, std::move(control), std::move(agent),
                                   duplicate(backdrop().disk_writes.get()), nullptr);
  // Every destination is a socket pair.
  vm_->agent().on_dial([this, executor](uint64_t stream, const proto::Dial& dial) {
    constexpr size_t most_servers = 8;
    const auto flow = std::make_shared<network::Flow>(executor, vm_);
    flow->accept(stream);
    if (dial.port() == 0) return;
    if (servers_.size() == most_servers) return flow->cut();
    flow->connect(std::move(servers_.emplace_back().theirs));
  });

  // This process stands in for the VMM's. Its pidfd is an eventfd, so that stopping the VM signals nobody.
  spawn(executor, await_ready(vm_));
  run_ready(loop_);
  proto::VmmEvent ready;
  ready.mutable_ready()->set_pid(::getpid());
  vmm_sends(ready.SerializeAsString(), true);
  vmm_has_spoken_ = false;

  daemon::Service& service = *this;
  auto connection = std::make_shared<daemon::Connection>(executor, std::move(client_.theirs), 1, ::geteuid(), service);
  spawn(executor, daemon::Connection::run(std::move(connection), connections_));
}

Task<> Switchboard::serve(daemon::CallPtr call, proto::Request request) {
  if (call->peer().scope) call->peer().scope->require(request);
  proto::Reply reply;
  reply.mutable_done();
  if (request.has_exec()) {
    const auto relay = daemon::start_command(call, vm_, request.exec().command());
    co_await relay->pass_input();
  } else if (request.has_list_commands() || request.has_attach() || request.has_steer() || request.has_kill()) {
    co_await daemon::relay_detached_call(call, vm_, request);
  } else if (request.has_files()) {
    const std::string user = "user";
    co_await daemon::relay_files(call, vm_, request.files(), user);
  } else if (request.has_logs()) {
    const std::string text = co_await vm_->console();
    reply.mutable_console()->set_text(text);
  } else if (request.has_create()) {
    co_await pool::run_after_fork(*vm_, backdrop().base->description());
  } else if (request.has_commit() && !capturing_) {
    capturing_ = worker_in_use_ = true;
    const OnExit captured([this] { capturing_ = false; });
    const pool::CaptureOptions options;
    co_await pool::capture(vm_, backdrop().base, pool::AfterCapture::carry_on, backdrop().store, backdrop().workers,
                           options);
  } else if (request.has_boot()) {
    for (bool more = true; more;) {
      const std::optional<proto::Request> part = co_await call->next();
      more = part && part->has_boot_part();
    }
  }
  call->finish(std::move(reply));
}

void Switchboard::client_sends(std::string_view bytes) {
  client_.unsent += bytes;
  sent_ += bytes;
  while (const auto frame = take_frame(sent_)) {
    proto::Request request;
    if (!request.ParseFromString(*frame)) continue;
    if (daemon::kind_of(request).subject.kind != daemon::Subject::Kind::open_call) ++open_calls_[request.id()];
  }
  settle();
}

void Switchboard::agent_sends(std::string_view packet) {
  // The vsock device passes on no other.
  if (packet.empty() || packet.size() > max_agent_message_bytes) return;
  send_packet(agent_.get(), packet, Wait::no);
  settle();
}

void Switchboard::vmm_sends(std::string_view packet, bool with_descriptor) {
  vmm_has_spoken_ = true;
  std::string bytes(packet);
  // No other process is looked at.
  if (proto::VmmEvent event; event.ParseFromString(bytes) && event.saved().holder_pid() != 0) {
    event.mutable_saved()->set_holder_pid(::getpid());
    bytes = event.SerializeAsString();
  }
  const Fd attached(check(::eventfd(0, EFD_CLOEXEC), "make an eventfd"));
  const int descriptor = attached.get();
  send_packet(vmm_.get(), bytes, Wait::no, std::span(&descriptor, with_descriptor ? 1 : 0));
  settle();
}

void Switchboard::vmm_saves(std::string_view saved_vm) {
  const Fd file = std::move(state_file_);
  if (!file) return;
  write_at(file.get(), bytes_of(saved_vm), 0, "the saved state");
  proto::VmmEvent event;
  event.mutable_saved()->set_holder_pid(::getpid());
  vmm_sends(event.SerializeAsString());
}

void Switchboard::servers_send(size_t bytes) {
  for (Peer& server : servers_) {
    server.unsent.append(bytes, 's');
    if (bytes == 0) server.end_output();
  }
  settle();
}

void Switchboard::settle() {
  for (bool moved = true; moved;) {
    if (worker_in_use_) wait_for_worker();
    moved = client_.pump();
    for (Peer& server : servers_) moved |= server.pump();
    moved |= run_ready(loop_);
    moved |= read_packets();
  }
  while (const auto frame = take_frame(client_.received)) check_reply(*frame);
  if (stop_reason()) require(printable(stop_reason()->what()) == stop_reason()->what(), "a stop's reason is printable");
}

bool Switchboard::read_packets() {
  static std::vector<char> buffer(max_agent_message_bytes);
  const Packet message = receive_packet(agent_.get(), buffer, Wait::no);
  if (message.outcome == Transfer::done) {
    require(for_agent.emplace_back().ParseFromString(std::string(message.bytes)), "the agent can read what it is sent");
  }
  Packet request = receive_packet(vmm_.get(), buffer, Wait::no, 1);
  if (!request.descriptors.empty()) state_file_ = std::move(request.descriptors.front());
  return message.outcome == Transfer::done || request.outcome == Transfer::done;
}

void Switchboard::check_reply(const std::string& frame) {
  proto::Reply reply;
  require(reply.ParseFromString(frame), "the client can read each reply");
  require(reply.last() || !reply.has_error(), "an error ends its call");
  if (reply.id() == 0) return require(reply.has_error() && client_.ended, "only a closing connection uses ID 0");
  require(open_calls_[reply.id()] > 0, "a reply belongs to an open call");
  if (reply.last()) --open_calls_[reply.id()];
  require(reply.data().bytes().size() <= max_data_bytes, "output comes in pieces");
  if (!reply.has_error()) return;

  const proto::Error& error = reply.error();
  require(printable(error.message()) == error.message(), "an error is printable");
  require(error.resource().empty() && error.retry_after_ms() == 0, "only admission names a resource");
  const bool blames_host = !proto::Error::Code_IsValid(error.code()) || error.code() == proto::Error::INTERNAL ||
                           error.code() == proto::Error::DAMAGED || error.code() == proto::Error::UNAVAILABLE;
  require(!blames_host || vmm_has_spoken_,
          "neither a client nor an agent can put the blame on the host, as in: ", error.message());
}

void Switchboard::finish() {
  client_.hang_up();
  for (const Peer& server : servers_) server.hang_up();
  vm_->stop(Error(ErrorCode::cancelled, "the run is over"));
  settle();
  require(loop_.stopped() && connections_ == 0 && vm_.use_count() == 1, "nothing outlives its client and its VM");
}

}  // namespace forkd::fuzz
