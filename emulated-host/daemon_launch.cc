#include "emulated-host/daemon_launch.h"

#include "base/error.h"
#include "base/file.h"
#include "base/folders.h"
#include "emulated-host/daemon_files.h"
#include "emulated-host/host.h"
#include "emulated-host/job.h"

namespace forkd::emulated {

int run_daemon(const DaemonLaunch& launch) {
  const StateFolder state(launch.state_dir);

  make_folders_above(launch.socket_path);
  const UnixListener listener(launch.socket_path);

  std::vector<std::string> arguments{inner_program_path()};
  arguments.insert(arguments.end(), {"--host", "kvm", "--state-dir", inner_state_dir, "--socket", inner_socket_path,
                                     "--inside-emulated-host"});
  FileCopies files = daemon_files();
  const Fd config = make_sealed_file("config", launch.config_text.value_or(""));
  if (launch.config_text) {
    arguments.insert(arguments.end(), {"--config", "/etc/forkd.toml"});
    files[arguments.back()] = cat("/proc/self/fd/", config.get());
  }
  arguments.insert(arguments.end(), launch.daemon_arguments.begin(), launch.daemon_arguments.end());
  return run_on_emulated_host({.arguments = arguments,
                               .memory_bytes = launch.memory_bytes,
                               .daemon = DaemonResources{state, listener, files},
                               .serve_files = nullptr});
}

}  // namespace forkd::emulated
