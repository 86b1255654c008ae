#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "client/client.h"

// Makes golden snapshots. Files are read here, with the caller's rights, and streamed to the daemon.
namespace forkd::builder {

struct Options {
  uint32_t vcpus = 1;
  std::optional<uint64_t> memory_bytes;  // 512 MiB for Linux, 256 MiB for the probe guest.
  std::optional<uint64_t> disk_bytes;    // 4 GiB for Linux, 16 MiB for the probe guest.
  std::string kernel;                    // An ELF file or bzImage, in place of the installed one.
  std::string modules;                   // That kernel's lib/modules/RELEASE, unless its drivers are built in.
  std::string kernel_arguments;
  bool remake_default_image = false;
  std::function<void(std::string_view)> progress = [](std::string_view) {};
};

// These return a running sandbox, which goes when `client` disconnects. `source` is a container image or a
// root file system, in any form that docs/images.md lists, or empty for the default Debian image.
proto::Sandbox boot_probe(client::Client& client, const Options& options = {});
proto::Sandbox boot_linux(client::Client& client, const std::string& source, const Options& options = {});

// These boot a sandbox, commit it under `name` with its working set, and remove it.
proto::Snapshot build_probe(client::Client& client, const std::string& name, const Options& options = {});
proto::Snapshot build_linux(client::Client& client, const std::string& name, const std::string& source,
                            const Options& options = {});

}  // namespace forkd::builder
