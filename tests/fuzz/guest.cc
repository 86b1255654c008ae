// Messages from a hostile agent and a hostile VMM, while a client that keeps to the protocol has calls open.
#include "proto/wire_limits.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/switchboard.h"

namespace forkd::fuzz {
namespace hostile_vm {
namespace {

enum Kind : uint8_t {
  open_call = 1,  // The agent's messages then go to its stream, unless they name one.
  choose_stream,
  from_agent,
  from_vmm,
  from_vmm_with_descriptor,
  saved_state,
  from_servers,
  padding,  // The agent's next message gets this much Data.
  from_client,
};
enum class Call : uint8_t { exec, detach, attach, list, kill, read, write, logs, after_fork, commit, count };

proto::Request request_for(Call call) {
  proto::Request request;
  if (call == Call::exec || call == Call::detach) {
    proto::Command& command = *request.mutable_exec()->mutable_command();
    command.add_argv("cat");
    command.set_open_stdin(true);
    command.set_detach(call == Call::detach);
  }
  if (call == Call::attach) request.mutable_attach();
  if (call == Call::list) request.mutable_list_commands();
  if (call == Call::kill) request.mutable_kill();
  if (call == Call::read) request.mutable_files()->mutable_read_tree();
  if (call == Call::write) request.mutable_files()->mutable_write();
  if (call == Call::logs) request.mutable_logs();
  if (call == Call::after_fork) request.mutable_create();
  if (call == Call::commit) request.mutable_commit();
  return request;
}

class Session {
 public:
  void take(const Step& action) {
    if (action.kind == open_call) open(static_cast<Call>(action.number % static_cast<uint8_t>(Call::count)));
    if (action.kind == choose_stream) stream_ = streams_[action.number % streams_.size()];
    if (action.kind == from_agent) send_as_agent(action.bytes);
    if (action.kind == from_vmm) board.vmm_sends(action.bytes);
    if (action.kind == from_vmm_with_descriptor) board.vmm_sends(action.bytes, true);
    if (action.kind == saved_state) board.vmm_saves(action.bytes);
    if (action.kind == from_servers) board.servers_send(action.number % (2 * connection_window_bytes));
    if (action.kind == padding) padding_ = action.number % max_agent_message_bytes;
    if (action.kind == from_client) continue_call(action.number % 2 == 1);
  }

  Switchboard board;
  uint64_t calls = 0;

 private:
  void send_as_client(proto::Request request) {
    request.set_id(calls);
    std::string frame;
    append_frame(frame, request.SerializeAsString());
    board.client_sends(frame);
  }

  void open(Call call) {
    ++calls;
    last_call_ = call;
    board.for_agent.clear();
    send_as_client(request_for(call));
    if (!board.for_agent.empty()) stream_ = streams_.emplace_back(board.for_agent.front().stream());
  }

  void continue_call(bool to_its_end) {
    proto::Request request;
    if (last_call_ == Call::write) {
      request.mutable_file_items()->add_items()->set_contents("contents");
      request.mutable_file_items()->set_end(to_its_end);
    } else if (to_its_end) {
      request.mutable_cancel();
    } else {
      request.mutable_data()->set_bytes("input");
    }
    if (calls > 0) send_as_client(request);
  }

  void send_as_agent(std::string_view bytes) {
    proto::GuestMessage ahead, behind;
    ahead.set_stream(stream_);
    if (padding_ > 0) behind.mutable_data()->set_bytes(std::string(std::exchange(padding_, 0), 'p'));
    board.agent_sends(cat(ahead.SerializeAsString(), bytes, behind.SerializeAsString()));
  }

  std::vector<uint64_t> streams_{guest_stream_bit, guest_stream_bit + 1};
  uint64_t stream_ = guest_stream_bit;
  Call last_call_ = Call::exec;
  size_t padding_ = 0;
};

void run(std::string_view input) {
  Session session;
  const Script script(input);
  for (const Step& action : script.steps()) {
    if (!session.board.stop_reason()) session.take(action);
  }
  require(session.board.client_is_connected(), "a VM cannot end a client's connection");
  for (uint64_t id = 1; id <= session.calls && session.board.stop_reason(); ++id) {
    require(session.board.open_calls(id) == 0, "a stopped VM's calls have ended");
  }
  session.board.finish();
}

std::vector<std::string> seeds() {
  proto::GuestMessage next;
  const auto said = [&](bool last = false) {
    next.set_last(last);
    return step(from_agent, std::exchange(next, {}).SerializeAsString());
  };
  const auto opened = [](Call call) { return step(open_call, static_cast<uint8_t>(call)); };
  std::string command, listing, tree, connection, failure;
  next.mutable_started()->set_pid(1);
  command += said() + step(from_client);
  next.mutable_credit()->set_bytes(1);
  command += said();
  next.mutable_data()->set_channel(proto::Data::STDOUT);
  const std::string output = step(padding, max_data_bytes) + said();
  next.mutable_exit()->set_status(1);
  command += output + output + said(true);

  proto::DetachedCommand& listed = *next.mutable_commands()->add_commands();
  listed.set_pid(1);
  listed.set_tag("tag");
  listed.add_argv("word");
  listed.mutable_exit();
  listing += opened(Call::list) + said(true);

  next.mutable_file_items()->add_items()->mutable_entry()->set_path("file");
  next.mutable_file_items()->add_items()->set_contents("contents");
  next.mutable_file_items()->add_items()->mutable_change()->set_path("file");
  tree += opened(Call::read) + said();
  next.mutable_done();
  const std::string done = said(true);
  tree += done + opened(Call::write) + step(from_client, 1) + done;

  next.mutable_dial()->set_port(80);
  connection += said() + step(from_servers, connection_window_bytes + 1);
  next.mutable_credit()->set_bytes(page_bytes);
  connection += said();
  next.mutable_data()->set_end(true);
  connection += step(padding, connection_window_bytes / 2) + said() + step(from_servers) + done;

  next.mutable_error()->set_code(proto::Error::DAMAGED);
  next.mutable_error()->set_message("\x1b[2J");
  failure += opened(Call::kill) + said() + opened(Call::logs) + opened(Call::attach);
  proto::VmmEvent event;
  event.set_console("console");
  failure += step(from_vmm, event.SerializeAsString());
  event.mutable_stopped()->mutable_reason()->set_message("\x1b[2J");
  failure += step(from_vmm, event.SerializeAsString());

  proto::SavedVm saved;
  saved.set_machine_state("state");
  saved.add_disk()->mutable_blocks()->set_count(2);
  saved.mutable_disk(0)->set_first_slot(1);
  const std::string capture = opened(Call::commit) + done + step(saved_state, saved.SerializeAsString());
  return {
      opened(Call::exec) + command, opened(Call::after_fork) + command, listing, tree, connection, failure, capture};
}

}  // namespace
}  // namespace hostile_vm

const Target guest_target{"guest", hostile_vm::run, hostile_vm::seeds};

}  // namespace forkd::fuzz
