#include "tests/agent/host_end.h"

#include <poll.h>

#include <algorithm>

#include "base/error.h"
#include "base/packet_socket.h"
#include "files/items.h"

namespace forkd::test {
namespace {

constexpr int patience_ms = 60'000;

short wait_for_socket(int socket, short events) {
  pollfd request{.fd = socket, .events = events};
  if (check(::poll(&request, 1, patience_ms), "poll") == 0) fail(ErrorCode::timeout, "the agent fell silent");
  return request.revents;
}

void demand(bool holds, std::string_view otherwise) {
  if (!holds) fail(ErrorCode::guest_failed, "the agent ", otherwise);
}

void take_items(Call& call, const proto::FileItems& items) {
  for (const proto::FileItem& item : items.items()) {
    if (item.has_entry()) call.entries.push_back(item.entry());
    if (item.has_change()) call.changes.push_back(item.change());
    call.output += item.contents();
  }
  const size_t cost = files::window_cost(items);
  call.unpaid_bytes += cost;
  demand(cost <= max_data_bytes && call.unpaid_bytes <= stream_window_bytes, "overran its window");
}

}  // namespace

HostEnd::HostEnd(Fd socket) : socket_(std::move(socket)), buffer_(max_agent_message_bytes, '\0') {
  const proto::GuestMessage first = receive();
  demand(first.stream() == 0 && first.hello().protocol_version() == agent_protocol_version, "did not say Hello");
}

Call& HostEnd::open(proto::HostMessage request) {
  const uint64_t stream = calls_.size() + 1;
  Call& call = calls_[stream];
  call.stream = stream;
  call.is_file_call = request.has_files();
  send(call, std::move(request));
  return call;
}

Call& HostEnd::start(const proto::Command& command) {
  proto::HostMessage request;
  *request.mutable_exec() = command;
  return open(request);
}

Call& HostEnd::finish(Call& call) {
  wait_until([&] { return call.ended; });
  return call;
}

void HostEnd::send(const Call& call, proto::HostMessage message) {
  message.set_stream(call.stream);
  const std::string bytes = message.SerializeAsString();
  // Like the daemon, this keeps reading while it cannot write.
  while (send_packet(socket(), bytes, Wait::no) == Transfer::would_block) {
    if ((wait_for_socket(socket(), POLLIN | POLLOUT) & POLLIN) != 0) take_message();
  }
}

void HostEnd::send_input(Call& call, std::string_view bytes, bool end) {
  do {
    wait_until([&] { return bytes.empty() || call.input_window > 0; });
    const std::string_view part = bytes.substr(0, std::min(max_data_bytes, call.input_window));
    bytes.remove_prefix(part.size());
    call.input_window -= part.size();
    proto::HostMessage message;
    message.mutable_data()->set_bytes(std::string(part));
    message.mutable_data()->set_end(end && bytes.empty());
    send(call, message);
  } while (!bytes.empty());
}

void HostEnd::resume(Call& call) {
  call.stalled = false;
  proto::HostMessage message;
  message.mutable_credit()->set_bytes(std::exchange(call.unpaid_bytes, 0));
  send(call, message);
}

void HostEnd::cancel(const Call& call) {
  proto::HostMessage message;
  message.mutable_cancel();
  send(call, message);
}

proto::CommandList HostEnd::list_commands(uint32_t after_pid) {
  proto::HostMessage message;
  message.mutable_list_commands()->set_after_pid(after_pid);
  return finish(open(message)).commands;
}

void HostEnd::wait_until(const std::function<bool()>& condition) {
  while (!condition()) {
    const auto owing = std::ranges::find_if(
        calls_, [](const auto& entry) { return entry.second.unpaid_bytes > 0 && !entry.second.stalled; });
    if (owing != calls_.end()) {
      resume(owing->second);
    } else {
      take_message();
    }
  }
}

void HostEnd::wait_for_output(const Call& call, std::string_view text) {
  wait_until([&] { return call.output.find(text) != std::string::npos; });
}

proto::GuestMessage HostEnd::receive() {
  Packet packet;
  do {
    wait_for_socket(socket(), POLLIN);
    packet = receive_packet(socket(), buffer_, Wait::no);
  } while (packet.outcome == Transfer::would_block);
  demand(packet.outcome == Transfer::done, "closed the connection");
  proto::GuestMessage message;
  demand(message.ParseFromString(std::string(packet.bytes)), "sent a malformed message");
  return message;
}

void HostEnd::take_message() {
  const proto::GuestMessage message = receive();
  if (message.has_command_ended()) return announced_ends.push_back(message.command_ended());
  Call& call = calls_.at(message.stream());
  demand(!call.ended, "sent a message after the last");
  call.ended = message.last();
  call.done = message.has_done();
  if (message.has_error()) call.error = message.error();
  if (message.has_exit()) call.exit = message.exit();
  if (message.has_started()) {
    demand(call.output.empty() && call.errors.empty(), "sent Data ahead of Started");
    call.pid = message.started().pid();
  }
  if (message.has_credit()) {
    call.input_window += message.credit().bytes();
    demand((call.pid || call.is_file_call) && call.input_window <= stream_window_bytes, "gave credit that was not due");
  }
  if (message.has_commands()) call.commands = message.commands();
  if (message.has_file_items()) take_items(call, message.file_items());
  if (message.has_data()) {
    const std::string& bytes = message.data().bytes();
    (message.data().channel() == proto::Data::STDERR ? call.errors : call.output) += bytes;
    call.unpaid_bytes += bytes.size();
    demand(bytes.size() <= max_data_bytes && call.unpaid_bytes <= stream_window_bytes, "overran its window");
  }
}

proto::Command shell(std::string_view script) {
  proto::Command command;
  command.add_argv("sh");
  command.add_argv("-c");
  command.add_argv(std::string(script));
  return command;
}

}  // namespace forkd::test
