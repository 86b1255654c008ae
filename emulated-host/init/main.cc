// forkd-emulated-init: PID 1 of the emulated host.

#include <sys/reboot.h>
#include <termios.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <exception>

#include "base/file.h"
#include "emulated-host/init/ports.h"
#include "emulated-host/init/supervisor.h"
#include "emulated-host/init/system_setup.h"
#include "emulated-host/job.h"

int main() {
  using namespace forkd::emulated;
  // It mounts over the root, kills every process and turns the machine off.
  if (::getpid() != 1 || ::access(job_file, F_OK) != 0) {
    std::fputs("This is the emulated host's init. To run a command there, use tools/emulated-host.\n", stderr);
    return 2;
  }
  try {
    std::signal(SIGPIPE, SIG_IGN);
    Job job = decode_job(forkd::read_file(job_file));
    set_up_system(job.is_daemon);
    Supervisor(std::move(job), open_port(relay_port)).run();
  } catch (const std::exception& error) {
    // This goes to the console, whose last lines the outside reports.
    std::fprintf(stderr, "%s\n", error.what());
    ::tcdrain(STDERR_FILENO);
  }
  return ::reboot(RB_POWER_OFF);
}
