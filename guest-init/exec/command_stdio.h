#pragma once

#include <string>

#include "base/fd.h"
#include "proto/command.pb.h"

namespace forkd::guest {

// The standard streams of a command: three pipes, or one terminal.
struct Stdio {
  struct Ends {
    Fd input;
    Fd output;
    Fd errors;
  };
  Ends ours;    // Non-blocking. With a terminal, `errors` is empty. Without open_stdin, `input` is.
  Ends theirs;  // With a terminal, all three are its slave. Otherwise `input` is empty if ours is.
};

Stdio open_stdio(const proto::Command& command);

void resize_terminal(int terminal, const proto::TerminalSize& size);

// Whether a pipe or terminal that is still open has nothing to be read.
bool is_drained(int fd);

// What a user would type to end the terminal's input.
std::string end_of_input_keys(int terminal, bool in_mid_line);

}  // namespace forkd::guest
