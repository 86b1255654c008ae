// forkd-emulated-host: runs one command on an emulated host.

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

#include "emulated-host/host.h"

namespace {

constexpr int own_failure_status = 125;

constexpr const char* usage = R"(usage: tools/emulated-host [--count] [--] COMMAND [ARGUMENT]...

Runs COMMAND as root on an emulated machine that has real KVM. It sees this machine's files read-only; what it writes
to /tmp is discarded. The exit status is the command's, or 125 if the emulated host fails.

  --count                    its clocks advance one nanosecond for each instruction
  FORKD_EMULATED_MEMORY=4G   the machine's memory (default: half of this one's)
  FORKD_EMULATED_CONSOLE=1   show its kernel's messages
)";

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string> command(argv + 1, argv + argc);
  if (!command.empty() && (command[0] == "--help" || command[0] == "-h")) {
    std::fputs(usage, stdout);
    return 0;
  }
  const bool counts = !command.empty() && command[0] == "--count";
  if (counts) command.erase(command.begin());
  if (!command.empty() && command[0] == "--") command.erase(command.begin());
  if (command.empty() || command[0].starts_with('-')) {
    std::fputs(usage, stderr);
    return own_failure_status;
  }
  try {
    return forkd::emulated::run_on_emulated_host({.arguments = command, .counts_instructions = counts});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "emulated-host: %s\n", error.what());
    return own_failure_status;
  }
}
