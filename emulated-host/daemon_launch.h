#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace forkd::emulated {

struct DaemonLaunch {
  std::string state_dir;    // Created if missing. The inner daemon's state is a disk image in it.
  std::string socket_path;  // Its folder is created if missing.
  std::vector<std::string> daemon_arguments;
  std::optional<std::string> config_text;
  std::optional<uint64_t> memory_bytes;  // By default $FORKD_EMULATED_MEMORY, or else half of this machine's.
};

// Boots the emulated host and runs this same program there, as
//
//   PROGRAM --host kvm --state-dir DIR --socket PATH --inside-emulated-host [--config FILE] DAEMON_ARGUMENTS...
//
// Relays the socket and the log until that daemon ends, and returns its exit status. SIGTERM, SIGINT and SIGHUP stop
// it, so call this from the main thread, before any other thread starts. Throws if the host cannot start or dies.
int run_daemon(const DaemonLaunch& launch);

}  // namespace forkd::emulated
