#include "tests/linux/tool/resident.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/units.h"

namespace forkd::test {
namespace {

// `attach` is bind or connect. The address is abstract, so it goes with the resident.
Fd resident_socket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
  Fd socket(check(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "create a socket"));
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  check(attach(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "reach resident ", name);
  return socket;
}

}  // namespace

std::string start_resident(const std::string& name, const std::function<Answer()>& set_up) {
  Fd listener = resident_socket(name, ::bind);
  check(::listen(listener.get(), 1), "listen as ", name);
  if (check(::fork(), "start ", name) != 0) {
    listener.reset();
    return ask_resident(name);
  }

  // The console is where a test that fails looks for the reason.
  const Fd console = open_file("/dev/console", O_WRONLY | O_NOCTTY);
  for (const int output : {STDOUT_FILENO, STDERR_FILENO}) check(::dup2(console.get(), output), "redirect output");
  const Answer answer = set_up();
  for (;;) {
    const Fd asker(
        check(retry_interrupted([&] { return ::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC); }), "accept"));
    write_all(asker.get(), bytes_of(answer()), "the answer");
  }
}

std::string ask_resident(const std::string& name) {
  std::string answer(page_bytes, '\0');
  answer.resize(read_fully(resident_socket(name, ::connect).get(), std::as_writable_bytes(std::span(answer)), name));
  if (answer.empty()) fail(ErrorCode::unavailable, "resident ", name, " ended without an answer");
  return answer;
}

void keep_running_during_snapshots() {
  check(::setns(open_file("/proc/1/ns/cgroup", O_RDONLY).get(), CLONE_NEWCGROUP), "enter the agent's cgroup namespace");
  check(::unshare(CLONE_NEWNS), "make a mount namespace");
  check(::mount("cgroup2", "/mnt", "cgroup2", 0, nullptr), "mount the root cgroup");
  write_file("/mnt/cgroup.procs", "0");
}

}  // namespace forkd::test
