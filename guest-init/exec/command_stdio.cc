#include "guest-init/exec/command_stdio.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "base/file.h"

namespace forkd::guest {
namespace {

Stdio open_terminal(const proto::Command& command) {
  Stdio stdio;
  stdio.ours.output = open_file("/dev/ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK);
  const int master = stdio.ours.output.get();
  const int locked = 0;
  check(::ioctl(master, TIOCSPTLCK, &locked), "unlock a terminal");
  resize_terminal(master, command.terminal());
  // A descriptor of its own lets input be watched and closed apart from output.
  if (command.open_stdin()) stdio.ours.input = duplicate(master);

  stdio.theirs.input = Fd(check(::ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), "open a terminal"));
  stdio.theirs.output = duplicate(stdio.theirs.input.get());
  stdio.theirs.errors = duplicate(stdio.theirs.input.get());
  return stdio;
}

void join_by_pipe(Fd& read_end, Fd& write_end) {
  Pipe pipe = make_pipe();
  read_end = std::move(pipe.read_end);
  write_end = std::move(pipe.write_end);
}

}  // namespace

Stdio open_stdio(const proto::Command& command) {
  if (command.has_terminal()) return open_terminal(command);
  Stdio stdio;
  if (command.open_stdin()) {
    join_by_pipe(stdio.theirs.input, stdio.ours.input);
    set_nonblocking(stdio.ours.input.get());
  }
  join_by_pipe(stdio.ours.output, stdio.theirs.output);
  set_nonblocking(stdio.ours.output.get());
  join_by_pipe(stdio.ours.errors, stdio.theirs.errors);
  set_nonblocking(stdio.ours.errors.get());
  return stdio;
}

void resize_terminal(int terminal, const proto::TerminalSize& size) {
  const auto narrow = [](uint32_t cells) { return static_cast<uint16_t>(std::min<uint32_t>(cells, USHRT_MAX)); };
  const winsize window{.ws_row = narrow(size.rows()), .ws_col = narrow(size.columns())};
  check(::ioctl(terminal, TIOCSWINSZ, &window), "resize a terminal");
}

bool is_drained(int fd) {
  // Unlike FIONREAD, this waits for the bytes that a terminal's driver has yet to hand to its line discipline.
  pollfd request{.fd = fd, .events = POLLIN};
  return check(::poll(&request, 1, 0), "poll a command's output") == 0;
}

std::string end_of_input_keys(int terminal, bool in_mid_line) {
  termios settings{};
  check(::tcgetattr(terminal, &settings), "read a terminal's settings");
  // In the middle of a line, the first key only hands that line over.
  const bool twice = in_mid_line && (settings.c_lflag & ICANON) != 0;
  std::string keys(twice ? 2 : 1, static_cast<char>(settings.c_cc[VEOF]));
  return keys;
}

}  // namespace forkd::guest
