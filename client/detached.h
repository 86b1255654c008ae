#pragma once

#include <string>
#include <vector>

#include "client/connection.h"

// Commands that run without a client. attach() is in client/exec.h.
namespace forkd::client {

// The guest chose all of it.
std::vector<proto::DetachedCommand> list_commands(Connection& connection, const std::string& sandbox);

void kill_command(Connection& connection, const std::string& sandbox, uint32_t pid, int signal);

}  // namespace forkd::client
