// Frames and requests from a hostile client, whose sandbox has an agent that keeps to the protocol.
#include "files/items.h"
#include "proto/wire_limits.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/switchboard.h"

namespace forkd::fuzz {
namespace api {
namespace {

enum Kind : uint8_t {
  request = 1,
  raw_bytes,
  piece_bytes,    // What follows is sent in pieces of this size.
  padding,        // The next request gets a field of this size.
  agent_answers,  // With credit if the number is even, and otherwise by ending its streams.
};

// The field that can be large: a request's input, its file's contents, or else one that the daemon does not know.
std::string padding_for(std::string_view bytes, size_t count) {
  constexpr uint32_t unknown_field = 999;
  proto::Request parsed, more;
  const std::string filling(count, 'p');
  if (!parsed.ParseFromString(std::string(bytes)) || count == 0) return "";
  if (parsed.has_data()) more.mutable_data()->set_bytes(filling);
  if (parsed.has_file_items()) more.mutable_file_items()->add_items()->set_contents(filling);
  if (parsed.has_exec()) more.mutable_exec()->mutable_command()->add_argv(filling);
  if (parsed.has_steer()) more.mutable_steer()->set_input(filling);
  return more.ByteSizeLong() > 0 ? more.SerializeAsString() : step(unknown_field, filling);
}

void answer_as_agent(Switchboard& board, bool to_the_end) {
  for (const proto::HostMessage& asked : std::exchange(board.for_agent, {})) {
    proto::GuestMessage answer;
    answer.set_stream(asked.stream());
    answer.set_last(to_the_end);
    if (to_the_end) {
      answer.mutable_error()->set_code(proto::Error::NOT_FOUND);
    } else if (asked.has_exec() || asked.has_attach()) {
      answer.mutable_started()->set_pid(1);
    } else if (asked.has_data() || asked.has_file_items()) {
      answer.mutable_credit()->set_bytes(asked.data().bytes().size() + files::window_cost(asked.file_items()));
    } else {
      continue;
    }
    board.agent_sends(answer.SerializeAsString());
  }
}

std::string framed(std::string_view payload) {
  std::string frame;
  append_frame(frame, payload);
  return frame;
}

void run(std::string_view input) {
  constexpr size_t most_padding = 300 * kib, most_pieces = 16;
  Switchboard board;
  // Less in all than a connection holds for calls that do not read it.
  size_t padding_left = mib;
  size_t piece = SIZE_MAX, pad = 0;
  const auto send = [&](std::string_view bytes) {
    for (size_t count = 0; count < most_pieces && bytes.size() > piece; ++count, bytes.remove_prefix(piece)) {
      board.client_sends(bytes.substr(0, piece));
    }
    board.client_sends(bytes);
  };
  const Script script(input);
  for (const Step& action : script.steps()) {
    if (!board.client_is_connected()) break;
    if (action.kind == request) send(framed(cat(action.bytes, padding_for(action.bytes, std::exchange(pad, 0)))));
    if (action.kind == raw_bytes) send(action.bytes);
    if (action.kind == piece_bytes) piece = action.number;
    if (action.kind == padding) {
      pad = std::min(action.number % most_padding, padding_left);
      padding_left -= pad;
    }
    if (action.kind == agent_answers) answer_as_agent(board, action.number % 2 == 1);
  }
  require(!board.stop_reason(), "a client cannot stop a VM");

  proto::Request status;
  status.mutable_status();
  status.set_id(UINT64_MAX);
  if (board.client_is_connected() && board.client_is_between_frames() && board.open_calls(status.id()) == 0) {
    board.client_sends(framed(status.SerializeAsString()));
    require(board.open_calls(status.id()) == 0, "a connection that stays open still answers");
  }
  board.finish();
}

std::vector<std::string> seeds() {
  proto::Request next;
  const auto as_call = [&](uint64_t id) {
    next.set_id(id);
    return step(request, std::exchange(next, {}).SerializeAsString());
  };
  std::string command, upload, token, others;
  next.mutable_exec()->set_sandbox(std::string(Switchboard::sandbox_id));
  next.mutable_exec()->mutable_command()->add_argv("cat");
  next.mutable_exec()->mutable_command()->add_env("A=b");
  next.mutable_exec()->mutable_command()->set_open_stdin(true);
  next.mutable_exec()->mutable_command()->set_timeout_ms(UINT32_MAX);
  command += as_call(1);
  next.mutable_data()->set_bytes("input");
  command += step(padding, max_data_bytes) + as_call(1) + step(agent_answers);
  next.mutable_resize()->set_rows(24);
  command += as_call(1);
  next.mutable_signal()->set_number(2);
  command += as_call(1);
  next.mutable_cancel();
  command += as_call(1);

  next.mutable_files()->mutable_write();
  upload += step(piece_bytes, 3) + as_call(2);
  next.mutable_file_items()->add_items()->mutable_entry()->set_path("file");
  upload += step(padding, page_bytes) + as_call(2) + step(agent_answers);
  next.mutable_file_items()->set_end(true);
  upload += as_call(2) + step(agent_answers, 1);

  next.mutable_authenticate()->set_key(cat("sandbox1.key.", Switchboard::sandbox_id, ".proof"));
  token += as_call(3) + command;
  next.mutable_authenticate()->set_public_sandbox("other");
  token += as_call(3) + upload;

  next.mutable_boot();
  others += as_call(4);
  next.mutable_boot_part();
  others += as_call(4);
  next.mutable_attach()->set_open_stdin(true);
  others += as_call(5);
  next.mutable_steer()->set_input("input");
  others += as_call(6) + step(agent_answers, 1) + step(raw_bytes, framed("\x08\x07").substr(1));
  return {command, upload, token, others};
}

}  // namespace
}  // namespace api

const Target api_target{"api", api::run, api::seeds};

}  // namespace forkd::fuzz
