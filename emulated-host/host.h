#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/unix_socket.h"
#include "emulated-host/boot_files.h"
#include "emulated-host/file_server.h"
#include "emulated-host/state_folder.h"

namespace forkd::emulated {

// What only a daemon has.
struct DaemonResources {
  const StateFolder& state;
  const UnixListener& listener;
  const FileCopies& files;
};

struct HostOptions {
  std::vector<std::string> arguments;
  // By default $FORKD_EMULATED_MEMORY, or else half of this machine's.
  std::optional<uint64_t> memory_bytes;
  std::optional<DaemonResources> daemon;
  // Each instruction of the whole machine then takes one nanosecond on its clocks. Not for a daemon, whose snapshots
  // need the TSC's rate to stay.
  bool counts_instructions = false;
  // Answers the host's requests for files. A daemon has files of its own, and sets this to null.
  void (*serve_files)(int stream) = serve_root_folder;
};

// Boots an emulated host, runs a program there with our standard streams, and returns its exit status.
//
// SIGTERM and SIGINT are passed on, so call this from the main thread, before any other thread starts. Throws if the
// host cannot start or dies.
int run_on_emulated_host(const HostOptions& options);

}  // namespace forkd::emulated
