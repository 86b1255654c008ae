#include "tests/fuzz/http_daemon.h"

#include "files/items.h"
#include "proto/wire_limits.h"

namespace forkd::fuzz {

bool GrantingDaemon::pump() {
  const bool moved = peer.pump();
  while (const auto frame = take_frame(peer.received)) {
    proto::Request request;
    require(request.ParseFromString(*frame), "the daemon can read each request");
    reply_.set_id(request.id());
    if (request.id() == guest_.failing_call) {
      reply_.mutable_error()->set_code(guest_.failure);
      send(true);
    } else {
      answer(request);
    }
  }
  return moved;
}

void GrantingDaemon::send(bool last) {
  reply_.set_last(last);
  append_frame(peer.unsent, reply_.SerializeAsString());
  reply_.clear_body();
}

void GrantingDaemon::answer(const proto::Request& request) {
  proto::Sandbox sandbox;
  sandbox.set_id("00000000000000aa");
  sandbox.set_state(guest_.paused ? proto::Sandbox::PAUSED : proto::Sandbox::RUNNING);
  sandbox.set_expires_unix_ns(1);
  proto::Snapshot snapshot;
  snapshot.add_names("tenant@name:latest");
  snapshot.set_sandbox_id(sandbox.id());

  if (request.has_data() || request.has_file_items() || request.has_files() || request.has_exec() ||
      request.has_attach() || request.has_connect_port()) {
    return answer_stream(request);
  }
  if (request.has_status()) {
    reply_.mutable_status()->set_tenant("tenant");
  } else if (request.has_list_commands()) {
    proto::DetachedCommand& command = *reply_.mutable_commands()->add_commands();
    command.set_pid(1);
    command.set_tag("tag");
    for (const std::string_view word : guest_.output) command.add_argv(std::string(word));
  } else if (request.has_list_sandboxes() || request.has_branch()) {
    for (int count = 0; count < 2; ++count) *reply_.mutable_sandboxes()->add_sandboxes() = sandbox;
  } else if (request.has_list_snapshots()) {
    *reply_.mutable_snapshots()->add_snapshots() = snapshot;
  } else if (request.has_commit() || request.has_inspect_snapshot()) {
    *reply_.mutable_snapshot() = snapshot;
  } else {
    *reply_.mutable_sandbox() = sandbox;
  }
  send(true);
}

void GrantingDaemon::answer_stream(const proto::Request& request) {
  const size_t cost = request.data().bytes().size() + files::window_cost(request.file_items());
  require(cost <= max_data_bytes, "input comes in pieces");
  sent_to_port += request.data().bytes();
  if (request.has_data() || (request.has_file_items() && !request.file_items().end())) {
    reply_.mutable_credit()->set_bytes(cost);
    return send(false);
  }
  if (request.has_files() || request.has_file_items()) {
    if (files::takes_items(request.files())) return;
    *reply_.mutable_file_items() = guest_.items;
    reply_.mutable_file_items()->add_items()->mutable_entry()->set_path("/file");
    send(false);
    return send(true);
  }
  reply_.mutable_started()->set_pid(1);
  send(false);
  for (const std::string_view piece : guest_.output) {
    reply_.mutable_data()->set_bytes(std::string(piece));
    send(false);
  }
  reply_.mutable_exit();
  send(true);
}

}  // namespace forkd::fuzz
