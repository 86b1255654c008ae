// Starts on the emulated host as forkd does, with a protocol small enough to test the launch alone. A connection's
// first byte is its request.
//
// usage: stand-in-daemon STATE_DIR SOCKET [ARGUMENT]...

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <filesystem>
#include <thread>
#include <vector>

#include "base/file.h"
#include "base/kvm_abi.h"
#include "base/unix_socket.h"
#include "emulated-host/daemon_launch.h"
#include "emulated-host/signal_queue.h"
#include "tests/emulated/streams.h"

namespace forkd::test {
namespace {

int guest_tsc_khz() {
  const Fd kvm = open_file("/dev/kvm", O_RDWR);
  const Fd vm(check(::ioctl(kvm.get(), KVM_CREATE_VM, 0), "create a VM"));
  const Fd vcpu(check(::ioctl(vm.get(), KVM_CREATE_VCPU, 0), "create a vCPU"));
  return check(::ioctl(vcpu.get(), KVM_GET_TSC_KHZ, 0), "read the TSC rate");
}

// Its process ID is in this file for as long as the stand-in for a sandbox runs.
constexpr const char* sandbox_file = "/run/sandbox";
// While this exists, a stop fails and leaves the sandbox running.
constexpr const char* cannot_save_file = "/run/cannot-save";

void start_sandbox() {
  const pid_t pid = check(::fork(), "fork");
  if (pid != 0) return replace_file(sandbox_file, cat(pid));
  ::close_range(0, ~0U, 0);
  for (;;) ::pause();
}

void serve_stand_in_client(const Fd& client, const std::string& state_dir) {
  const std::string request = receive_text(client, 1);
  try {
    if (request == "e") {
      for (std::string part; !(part = receive_text(client, 64 * kib)).empty();) send_text(client, part);
    }
    if (request == "w") replace_file(state_dir + "/kept", receive_rest(client));
    if (request == "r") send_text(client, read_file(state_dir + "/kept"));
    if (request == "f") send_text(client, read_file(receive_rest(client)));
    if (request == "c") replace_file(receive_rest(client), "");
    if (request == "u") std::filesystem::remove(receive_rest(client));
    if (request == "s") start_sandbox();
    if (request == "d") send_text(client, cat(std::filesystem::space(state_dir).available));
    if (request == "x") ::_exit(EXIT_FAILURE);
    if (request == "k") send_text(client, cat(guest_tsc_khz()));
    if (request == "t") send_text(client, cat(unix_time_ns()));
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
}

int run_stand_in(const std::string& state_dir, const std::string& socket_path, const std::string& last_argument) {
  emulated::SignalQueue signals{SIGTERM};
  const UnixListener listener(socket_path);
  std::fprintf(stderr, "serving with %s\n", last_argument.c_str());
  std::array watched{pollfd{listener.fd(), POLLIN}, pollfd{signals.fd(), POLLIN}};
  while (check(::poll(watched.data(), watched.size(), -1), "wait") > 0 && watched[1].revents == 0) {
    std::thread(serve_stand_in_client, Fd(::accept4(listener.fd(), nullptr, nullptr, SOCK_CLOEXEC)), state_dir)
        .detach();
  }
  while (std::filesystem::exists("/run/slow")) ::pause();
  if (std::filesystem::exists(cannot_save_file)) return EXIT_FAILURE;
  if (std::filesystem::exists(sandbox_file)) {
    ::kill(std::stoi(read_file(sandbox_file)), SIGKILL);
    replace_file(state_dir + "/kept", "paused");
  }
  // Not synced: a clean stop must do that.
  send_text(open_file(state_dir + "/kept", O_WRONLY | O_CREAT | O_APPEND), ", then stopped");
  return 7;
}

}  // namespace
}  // namespace forkd::test

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::signal(SIGPIPE, SIG_IGN);
  try {
    if (arguments.at(0) == "--host")
      return forkd::test::run_stand_in(arguments.at(3), arguments.at(5), arguments.back());
    return forkd::emulated::run_daemon({.state_dir = arguments.at(0),
                                        .socket_path = arguments.at(1),
                                        .daemon_arguments = {arguments.begin() + 2, arguments.end()},
                                        .config_text = "its settings",
                                        .memory_bytes = forkd::gib});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
