#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// What the two sides of the emulator agree on. Both come from one build, so nothing here has a version.
namespace forkd::emulated {

// The program that an emulated host exists to run.
struct Job {
  std::vector<std::string> arguments;
  std::vector<std::string> environment;  // KEY=VALUE
  std::string working_folder;
  bool is_daemon = false;  // Then it has files of its own, a state disk and a relayed socket, and no input.

  bool operator==(const Job&) const = default;
};

std::string encode_job(const Job& job);
Job decode_job(std::string_view bytes);

// In the initramfs. Modules load in the order of their names.
constexpr const char* job_file = "/job";
constexpr const char* modules_folder = "/modules";
constexpr const char* daemon_root_folder = "/own";  // Becomes the root, in place of the outer machine's.

// Inside the emulated host.
constexpr const char* inner_state_dir = "/run/forkd/state";
constexpr const char* inner_socket_path = "/run/forkd/forkd.sock";
constexpr const char* uplink_socket_path = "/run/forkd/uplink.sock";  // See uplink.h.

// The numbers of the virtio serial ports.
constexpr int relay_port = 1;
constexpr int files_port = 2;

// The largest FUSE request or reply on the files port.
constexpr uint32_t max_fuse_message_bytes = 256 * 1024;

}  // namespace forkd::emulated
