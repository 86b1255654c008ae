#pragma once

#include <string>
#include <vector>

#include "tools/forkctl/commands/command_line.h"

namespace forkd::forkctl {

// Serves `forkctl __complete WORD…`, which the scripts in tools/deploy call with the words up to the cursor. Prints
// what the last one can become, one a line. A --socket among the words is stored in `socket`.
void print_completions(CommandLine& line, const CLI::App& root, std::vector<std::string> words, std::string& socket);

}  // namespace forkd::forkctl
