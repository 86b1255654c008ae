// forkd-qemu-jail: confines itself, and becomes QEMU.
//
// usage: forkd-qemu-jail DISK QEMU [ARGUMENT]...    DISK is a daemon's image, or empty for a command.

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "base/unix_socket.h"
#include "emulated-host/jail/confinement.h"
#include "emulated-host/jail/handover.h"

namespace forkd::emulated {
namespace {

namespace fs = std::filesystem;

AllowedFiles files_of_qemu(const fs::path& qemu, const std::string& disk) {
  AllowedFiles files{
      .readable = {qemu, "/lib", "/lib64", "/etc/ld.so.cache", "/dev/urandom", "/proc/sys/vm/overcommit_memory"},
      .writable = {"/dev/null", disk}};
  for (const fs::path& prefix : {fs::path("/usr"), fs::canonical(qemu).parent_path().parent_path()}) {
    for (const char* folder : {"lib", "lib64", "share/qemu", "share/seabios"})
      files.readable.push_back(prefix / folder);
  }
  return files;
}

// QEMU stops the machine when a write to its disk fails, and repeats the write when it is told to go on. This is a
// process of its own because the machine may outlive the daemon.
[[noreturn]] void retry_failed_writes(int monitor) {
  write_all(monitor, bytes_of(R"({"execute": "qmp_capabilities"})"), "QEMU's monitor");
  std::string line;
  for (char letter = 0; ::read(monitor, &letter, 1) == 1;) {
    constexpr size_t longest_line = 4096;
    if (line.size() < longest_line) line += letter;
    if (letter != '\n' || std::exchange(line, {}).find(R"("STOP")") == std::string::npos) continue;
    static_cast<void>(std::fprintf(stderr, "%s\n", write_failed_line));
    std::this_thread::sleep_for(std::chrono::seconds(1));
    write_all(monitor, bytes_of(R"({"execute": "cont"})"), "QEMU's monitor");
  }
  ::_exit(EXIT_SUCCESS);
}

void start_retrying_writes() {
  auto [ours, qemus] = make_stream_pair();
  if (check(::fork(), "start a process") == 0) {
    check(::dup2(ours.release(), STDIN_FILENO), "keep QEMU's monitor");
    ::close_range(STDERR_FILENO + 1, ~0U, 0);
    confine({});
    retry_failed_writes(STDIN_FILENO);
  }
  // Either may have the number that the other is to get.
  const Fd above(check(::fcntl(qemus.get(), F_DUPFD_CLOEXEC, qemu_monitor + 1), "pass on QEMU's monitor"));
  ours.reset();
  qemus.reset();
  check(::dup2(above.get(), qemu_monitor), "pass on QEMU's monitor");
}

void become_qemu(const std::string& disk, char** arguments) {
  ::close_range(qemu_monitor, ~0U, 0);
  // A shutdown or a logout signals every process, and QEMU would end before the daemon had paused its sandboxes.
  sigset_t ignored;
  ::sigemptyset(&ignored);
  for (const int number : {SIGTERM, SIGINT, SIGHUP, SIGPIPE}) ::sigaddset(&ignored, number);
  ::pthread_sigmask(SIG_BLOCK, &ignored, nullptr);
  // A daemon's host stops by itself once the outside has gone.
  if (disk.empty()) {
    check(::prctl(PR_SET_PDEATHSIG, SIGKILL), "tie QEMU to its parent");
  } else {
    start_retrying_writes();
  }
  confine(files_of_qemu(arguments[0], disk));
  check(::execv(arguments[0], arguments), "start ", arguments[0]);
}

}  // namespace
}  // namespace forkd::emulated

int main(int argc, char** argv) {
  if (argc < 3) {
    static_cast<void>(std::fputs("forkd-qemu-jail is started by forkd. Run forkd instead.\n", stderr));
    return 2;
  }
  try {
    forkd::emulated::become_qemu(argv[1], argv + 2);
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  }
  return 1;
}
