#include "files/local_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ratio>
#include <system_error>

namespace forkd::files {
namespace {

std::optional<ErrorCode> code_for(int number) {
  switch (number) {
    case ENOENT:
      return ErrorCode::not_found;
    case EACCES:
    case EPERM:
    case EROFS:
      return ErrorCode::permission_denied;
    case EEXIST:
    case ENOTEMPTY:
    case EBUSY:
    case ETXTBSY:
      return ErrorCode::conflict;
    case ENOTDIR:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case EINVAL:
    case ENXIO:
    case EXDEV:
      return ErrorCode::invalid_argument;
    default:
      return std::nullopt;
  }
}

int64_t unix_ns(const timespec& time) {
  constexpr int64_t max_seconds = INT64_MAX / std::nano::den - 1;
  return std::clamp<int64_t>(time.tv_sec, -max_seconds, max_seconds) * std::nano::den + time.tv_nsec;
}

}  // namespace

void fail_file(int number, std::string_view operation, std::string_view path) {
  const std::string what = cat(operation, " ", printable(path));
  if (const auto code = code_for(number)) fail(*code, "cannot ", what, ": ", std::generic_category().message(number));
  fail_errno(number, what);
}

std::string join(std::string_view folder, std::string_view name) {
  return cat(folder, folder.empty() || name.empty() || folder.ends_with('/') ? "" : "/", name);
}

std::string without_trailing_slashes(std::string path) {
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

SplitPath split_path(std::string_view path) {
  const size_t slash = path.rfind('/');
  if (slash == std::string_view::npos) return {.name = std::string(path)};
  return {.folder = std::string(path.substr(0, std::max<size_t>(slash, 1))),
          .name = std::string(path.substr(slash + 1))};
}

Place place_of(const std::string& path) {
  return {.folder = AT_FDCWD, .name = path, .shown = path};
}

std::optional<struct stat> find_status(const Place& place, Follow follow) {
  struct stat status{};
  const int result =
      ::fstatat(place.folder, place.name.c_str(), &status, follow == Follow::yes ? 0 : AT_SYMLINK_NOFOLLOW);
  if (result < 0 && errno == ENOENT) return std::nullopt;
  check_file(result, "examine", place.shown);
  return status;
}

struct stat status_of(const Place& place, Follow follow) {
  const auto status = find_status(place, follow);
  if (!status) fail_file(ENOENT, "find", place.shown);
  return *status;
}

proto::FileInfo describe(const Place& place, const struct stat& status) {
  proto::FileInfo info;
  info.set_mode(status.st_mode & permission_bits);
  info.set_size_bytes(status.st_size);
  info.set_modified_unix_ns(unix_ns(status.st_mtim));
  info.set_uid(status.st_uid);
  info.set_gid(status.st_gid);
  if (S_ISDIR(status.st_mode)) {
    info.set_kind(proto::FileInfo::FOLDER);
  } else if (S_ISLNK(status.st_mode)) {
    info.set_kind(proto::FileInfo::SYMLINK);
    std::string target(PATH_MAX, '\0');
    const ssize_t size = ::readlinkat(place.folder, place.name.c_str(), target.data(), target.size());
    // Some links in /proc can be seen but not read.
    if (size < 0 && errno != EACCES && errno != ENOENT) fail_file(errno, "read the link", place.shown);
    info.set_link_target(target.substr(0, std::max<ssize_t>(size, 0)));
  } else if (!S_ISREG(status.st_mode)) {
    info.set_kind(proto::FileInfo::OTHER);
  }
  return info;
}

Fd open_folder(const Place& place, Follow follow) {
  const int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC | (follow == Follow::yes ? 0 : O_NOFOLLOW);
  return Fd(check_file(::openat(place.folder, place.name.c_str(), flags), "open the folder", place.shown));
}

Fd open_regular_file(const Place& place, int flags, mode_t mode) {
  flags |= O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
  Fd file(check_file(::openat(place.folder, place.name.c_str(), flags, mode), "open", place.shown));
  struct stat status{};
  check_file(::fstat(file.get(), &status), "examine", place.shown);
  if (!S_ISREG(status.st_mode)) fail(ErrorCode::invalid_argument, printable(place.shown), " is not a regular file");
  return file;
}

}  // namespace forkd::files
