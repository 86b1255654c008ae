#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/fd.h"
#include "proto/files.pb.h"

// Calls on this machine's files, with errors that a client can act on.
namespace forkd::files {

constexpr mode_t permission_bits = 07777;

// Throws "cannot <operation> <path>: <cause>", with the code that fits the cause.
[[noreturn]] void fail_file(int number, std::string_view operation, std::string_view path);

template <std::signed_integral Result>
Result check_file(Result result, std::string_view operation, std::string_view path) {
  if (result < 0) fail_file(errno, operation, path);
  return result;
}

// An empty part adds nothing.
std::string join(std::string_view folder, std::string_view name);
// Keeps the one of "/".
std::string without_trailing_slashes(std::string path);

struct SplitPath {
  std::string folder;  // Empty if there is no slash.
  std::string name;
};
SplitPath split_path(std::string_view path);

// A name in an open folder, or a path with AT_FDCWD.
struct Place {
  int folder;
  std::string name;
  std::string shown;  // In errors.
};
Place place_of(const std::string& path);

enum class Follow : uint8_t { no, yes };

// Empty if nothing is there.
std::optional<struct stat> find_status(const Place& place, Follow follow);
struct stat status_of(const Place& place, Follow follow);
// With neither the path nor the owner's names.
proto::FileInfo describe(const Place& place, const struct stat& status);

Fd open_folder(const Place& place, Follow follow);
// Throws if it is anything but a regular file, and never waits for the other end of a named pipe.
Fd open_regular_file(const Place& place, int flags, mode_t mode = 0);

}  // namespace forkd::files
