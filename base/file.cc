#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"

namespace forkd {

Fd open_file(const std::string& path, int flags, mode_t mode) {
  const int fd = retry_interrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); });
  if (fd < 0 && errno == ENOENT) fail(ErrorCode::not_found, "cannot open ", path, ": No such file or directory");
  return Fd(check(fd, "open ", path));
}

Fd open_unnamed_file(const std::string& folder) {
  return Fd(check(::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600), "create a file in ", folder));
}

uint64_t file_size(int fd) {
  struct stat status{};
  check(::fstat(fd, &status), "read a file's size");
  return status.st_size;
}

std::string read_file(const std::string& path) {
  const Fd file = open_file(path, O_RDONLY);
  // Files of /proc report no size, so the size is only a first guess.
  constexpr size_t slack = 4096;
  std::string contents(file_size(file.get()) + slack, '\0');
  size_t used = 0;
  for (;;) {
    used += read_fully(file.get(), std::as_writable_bytes(std::span(contents).subspan(used)), path);
    if (used < contents.size()) break;
    contents.resize(contents.size() * 2);
  }
  contents.resize(used);
  return contents;
}

void write_file(const std::string& path, std::string_view contents) {
  write_all(open_file(path, O_WRONLY | O_TRUNC).get(), bytes_of(contents), path);
}

void replace_file(const std::string& path, std::string_view contents) {
  const std::string draft = path + ".new";
  try {
    const Fd file = open_file(draft, O_WRONLY | O_CREAT | O_TRUNC);
    write_all(file.get(), bytes_of(contents), draft);
    check(::fsync(file.get()), "sync ", draft);
    check(::rename(draft.c_str(), path.c_str()), "replace ", path);
  } catch (...) {
    ::unlink(draft.c_str());
    throw;
  }
  sync_folder(std::filesystem::absolute(path).parent_path());
}

void sync_folder(const std::string& path) {
  const Fd folder = open_file(path, O_RDONLY | O_DIRECTORY);
  check(::fsync(folder.get()), "sync ", path);
}

Fd make_memory_file(const char* name) {
  return Fd(check(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create the memory file ", name));
}

Fd make_sealed_file(const char* name, std::string_view contents) {
  Fd file = make_memory_file(name);
  write_at(file.get(), bytes_of(contents), 0, name);
  seal_file(file.get());
  return file;
}

void seal_file(int fd) {
  check(::fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL), "seal a memory file");
}

}  // namespace forkd
