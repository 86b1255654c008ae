#include "base/install_paths.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <optional>

#include "base/error.h"

namespace forkd {
namespace {

std::filesystem::path program_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace

std::string sibling_program(std::string_view name) {
  return program_folder() / name;
}

std::string shared_file(std::string_view name) {
  return program_folder().parent_path() / "share/forkd" / name;
}

std::string default_socket_path() {
  if (const auto path = variable("FORKD_SOCKET")) return *path;
  if (::geteuid() == 0) return "/run/forkd/forkd.sock";
  if (const auto folder = variable("XDG_RUNTIME_DIR")) return *folder + "/forkd.sock";
  return default_state_dir() + "/forkd.sock";
}

std::string default_state_dir() {
  if (::geteuid() == 0) return "/var/lib/forkd";
  if (const auto folder = variable("XDG_STATE_HOME")) return *folder + "/forkd";
  if (const auto home = variable("HOME")) return *home + "/.local/state/forkd";
  fail(ErrorCode::invalid_argument,
       "HOME is not set, so there is no default state folder; pass --state-dir and --socket");
}

}  // namespace forkd
