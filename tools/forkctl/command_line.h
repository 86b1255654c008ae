#pragma once

#include <string>
#include <vector>

namespace forkd::forkctl {

// Does what the arguments, less the program's name, ask for. Returns the status to exit with, or throws.
int run_command_line(std::vector<std::string> arguments);

}  // namespace forkd::forkctl
