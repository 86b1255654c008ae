#pragma once

#include "base/child.h"
#include "bench/compare/contender.h"

namespace forkd::bench {

// Another VMM, with its guest's serial port on its standard input and output.
class PeerProcess {
 public:
  // `control`, if there is one, becomes its descriptor 3.
  explicit PeerProcess(const Argv& arguments, int control = -1);

  pid_t pid() const { return child_.pid(); }

  // Waits for a guest that is booting. Linux then gets the same warm-up as under forkd.
  void boot(const GuestFiles& guest);
  void send(const Argv& argv);
  void await_answer(std::string_view wanted = "the guest's answer");
  void run(const Argv& argv) {
    send(argv);
    await_answer();
  }

  // Returns what has arrived on `fd`, once that is anything. `wanted` is for the error if nothing does.
  std::string read_some(int fd, std::string_view wanted);
  // Quotes the end of what the VMM and its guest have printed.
  [[noreturn]] void give_up(std::string_view reason);

 private:
  std::string name_;
  Pipe input_ = make_pipe();
  Pipe output_ = make_pipe();
  Child child_;
  std::string printed_;
};

// The first line that `program --version` prints, in letters, digits and simple punctuation.
std::string version_of(const std::string& program);

}  // namespace forkd::bench
