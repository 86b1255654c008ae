#include "forkd/emulated/daemon_launch.h"

#include <filesystem>

#include "base/error.h"
#include "base/folders.h"
#include "forkd/emulated/host.h"
#include "forkd/emulated/job.h"

namespace forkd::emulated {

int run_daemon(const DaemonLaunch& launch) {
  const StateFolder state(launch.state_dir);

  make_folders_above(launch.socket_path);
  const UnixListener listener(launch.socket_path);

  std::vector<std::string> arguments{std::filesystem::read_symlink("/proc/self/exe")};
  arguments.insert(arguments.end(), {"--host", "kvm", "--state-dir", inner_state_dir, "--socket", inner_socket_path,
                                     "--inside-emulated-host"});
  arguments.insert(arguments.end(), launch.daemon_arguments.begin(), launch.daemon_arguments.end());
  return run_on_emulated_host(
      {.arguments = arguments, .memory_bytes = launch.memory_bytes, .daemon = DaemonResources{state, listener}});
}

}  // namespace forkd::emulated
