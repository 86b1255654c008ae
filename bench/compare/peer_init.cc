// PID 1 of a Linux guest under another VMM. It starts up as forkd-init does, and runs commands from the serial port.
// It renews nothing and confines nothing, so it has less to do than forkd's agent.
#include <fcntl.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "bench/serial/protocol.h"
#include "guest-init/boot/modules.h"
#include "guest-init/boot/root_tree.h"
#include "guest-init/runtime/console.h"
#include "proto/guest_path.h"

namespace forkd::bench {
namespace {

std::string read_request() {
  std::string request;
  while (!request.ends_with(serial::end_of_request)) {
    std::array<char, 256> bytes{};
    request.append(bytes.data(), check(::read(STDIN_FILENO, bytes.data(), bytes.size()), "read the serial port"));
  }
  request.erase(0, request.find_first_not_of(serial::padding));
  request.pop_back();
  return request;
}

bool run_request(std::string request) {
  std::vector<char*> argv;
  for (size_t at = 0; at < request.size(); at = request.find('\0', at) + 1) argv.push_back(&request[at]);
  if (argv.empty()) return true;
  argv.push_back(nullptr);
  const pid_t child = check(::fork(), "start a command");
  if (child == 0) {
    const int nothing = ::open("/dev/null", O_RDWR);
    ::dup2(nothing, STDIN_FILENO);
    ::dup2(nothing, STDOUT_FILENO);
    ::execvp(argv.front(), argv.data());
    ::_exit(EXIT_FAILURE);
  }
  int status = 0;
  check(::waitpid(child, &status, 0), "wait for a command");
  return status == 0;
}

[[noreturn]] void serve_serial_port() {
  guest::load_boot_modules();
  guest::switch_to_root_disk();
  guest::mount_system_folders();
  ::setenv("PATH", std::string(default_guest_path).c_str(), 1);
  ::setenv("HOME", "/root", 1);

  termios mode{};
  check(::tcgetattr(STDIN_FILENO, &mode), "read the console's mode");
  ::cfmakeraw(&mode);
  check(::tcsetattr(STDIN_FILENO, TCSANOW, &mode), "make the console raw");
  for (bool succeeded = true;; succeeded = run_request(read_request())) {
    const char answer = succeeded ? serial::succeeded : serial::failed;
    write_all(STDOUT_FILENO, bytes_of({&answer, 1}), "the serial port");
  }
}

}  // namespace
}  // namespace forkd::bench

int main() {
  try {
    if (::getpid() == 1) forkd::bench::serve_serial_port();
    forkd::guest::log_line("this program runs only as PID 1 of a guest of `forkd-bench compare`");
  } catch (const std::exception& error) {
    forkd::guest::log_line(error.what());
  }
  return EXIT_FAILURE;
}
