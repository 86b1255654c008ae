#include "client/detached.h"

#include "base/error.h"
#include "client/open_call.h"

namespace forkd::client {
namespace {

// More than a guest has room for. It keeps one that lies from filling this process's memory.
constexpr size_t max_list_bytes = size_t{64} << 20;

}  // namespace

std::vector<proto::DetachedCommand> list_commands(Connection& connection, const std::string& sandbox) {
  std::vector<proto::DetachedCommand> commands;
  proto::Request request;
  request.mutable_list_commands()->set_sandbox(sandbox);
  for (size_t bytes = 0; bytes < max_list_bytes;) {
    const proto::CommandList part = OpenCall(connection, request).receive_whole().commands();
    commands.insert(commands.end(), part.commands().begin(), part.commands().end());
    if (!part.more() || part.commands().empty()) return commands;
    request.mutable_list_commands()->set_after_pid(commands.back().pid());
    bytes += part.ByteSizeLong() + part.commands_size() * sizeof(proto::DetachedCommand);
  }
  fail(ErrorCode::guest_failed, "the guest's list of commands does not end");
}

void kill_command(Connection& connection, const std::string& sandbox, uint32_t pid, int signal) {
  proto::Request request;
  request.mutable_kill()->set_sandbox(sandbox);
  request.mutable_kill()->set_pid(pid);
  request.mutable_kill()->set_signal(signal);
  OpenCall(connection, request).receive_whole();
}

}  // namespace forkd::client
