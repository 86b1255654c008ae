#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace forkd::bench {

using Argv = std::vector<std::string>;

// Where a Linux guest finds the project that it is to clone.
constexpr std::string_view project_path = "/srv/project";

// The guest that a benchmark boots.
struct GuestFiles {
  bool is_linux() const { return !disk.empty(); }
  // A command that does nothing.
  Argv empty_command() const { return {is_linux() ? "true" : "ping"}; }

  uint64_t memory_bytes = 0;
  std::string kernel;  // An ELF file.
  // The rest are for Linux.
  std::string disk;
  std::string disk_chunks;      // The same disk as one BootPart, which spares an emulated processor the compression.
  std::string agent_initramfs;  // With forkd-init.
  std::string peer_initramfs;   // With peer-init.
};

GuestFiles probe_files();

// Writes the kernel, both initramfs files and a disk of `source`, or else of the default image. `project` may be empty.
void write_linux_files(const std::string& folder, const std::string& source, const std::string& project);
GuestFiles linux_files_in(const std::string& folder);

}  // namespace forkd::bench
