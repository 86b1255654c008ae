#include "guest-init/files/file_worker.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <climits>

#include "base/packet_socket.h"
#include "guest-init/files/file_operations.h"
#include "guest-init/runtime/console.h"
#include "guest-init/runtime/host_link.h"
#include "guest-init/runtime/own_leftovers.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"

namespace forkd::guest {
namespace {

constexpr int worker_socket = 3;
constexpr size_t max_error_bytes = 2 * kib;

[[noreturn]] void fail_cancelled() {
  fail(ErrorCode::cancelled, "the call was cancelled");
}

void send_items(proto::FileItems items) {
  proto::GuestMessage message;
  *message.mutable_file_items() = std::move(items);
  if (send_packet(worker_socket, message.SerializeAsString(), Wait::yes) != Transfer::done) fail_cancelled();
}

void receive_items(const std::function<void(const proto::FileItem&)>& take) {
  std::string buffer(max_agent_message_bytes, '\0');
  for (proto::FileItems items; !items.end();) {
    const Packet packet = receive_packet(worker_socket, buffer, Wait::yes);
    if (packet.outcome != Transfer::done) fail_cancelled();
    if (!items.ParseFromArray(packet.bytes.data(), static_cast<int>(packet.bytes.size()))) fail_cancelled();
    for (const proto::FileItem& item : items.items()) take(item);
  }
}

proto::GuestMessage outcome_of(const proto::FileRequest& request) {
  proto::GuestMessage outcome;
  outcome.set_last(true);
  try {
    files::ItemSender sender(data_chunk_bytes, send_items);
    perform_file_request(request, sender, receive_items);
    sender.flush();
    outcome.mutable_done();
  } catch (const std::exception& exception) {
    *outcome.mutable_error() = to_proto(exception);
    outcome.mutable_error()->set_message(printable(std::string_view(exception.what()).substr(0, max_error_bytes)));
  }
  return outcome;
}

// Never returns or unwinds into the agent's code, whose destructors would act on the agent's epoll instance.
[[noreturn]] void run_worker(const proto::FileRequest& request, int socket, Workload& workload) noexcept {
  try {
    ::prctl(PR_SET_NAME, "forkd-files");
    // A watch can last into a snapshot, with its copy of the agent's stack.
    if (request.has_watch()) wipe_stack_and_registers();
    // This needs the agent's descriptors.
    workload.confine();
    check(::dup2(socket, worker_socket), "move a descriptor");
    check(::close_range(worker_socket + 1, UINT_MAX, 0), "close the agent's descriptors");
    send_packet(worker_socket, outcome_of(request).SerializeAsString(), Wait::yes);
  } catch (const std::exception& exception) {
    log_line(exception.what());
  }
  ::_exit(0);
}

}  // namespace

FileWorker start_file_worker(const proto::FileRequest& request, Workload& workload) {
  auto [ours, theirs] = make_packet_socket_pair();
  const pid_t pid = workload.fork().pid;
  if (pid == 0) run_worker(request, theirs.get(), workload);
  return {.pid = pid, .socket = std::move(ours)};
}

}  // namespace forkd::guest
