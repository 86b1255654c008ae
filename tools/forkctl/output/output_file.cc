#include "tools/forkctl/output/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/random.h"

namespace forkd::forkctl {
namespace {

std::string temporary_path_beside(const std::string& path) {
  return cat(path, ".", random_id(), ".part");
}

}  // namespace

OutputFile::OutputFile(const std::string& path) {
  namespace fs = std::filesystem;
  if (path == "-") {
    file_ = duplicate(STDOUT_FILENO);
  } else if (fs::exists(path) && !fs::is_regular_file(path)) {
    file_ = open_file(path, O_WRONLY);
  } else {
    path_ = fs::weakly_canonical(fs::absolute(path));
    // A file without a name goes even if a signal ends us, but not every file system has those.
    file_ = Fd(::open(fs::path(path_).parent_path().c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0600));
    if (!file_) {
      const std::string temporary = temporary_path_beside(path_);
      file_ = open_file(temporary, O_WRONLY | O_CREAT | O_EXCL);
      temporary_path_ = temporary;
    }
  }
  if (::isatty(fd()) != 0) fail(ErrorCode::invalid_argument, "an export is not text: name a file, or use a pipe");
}

OutputFile::~OutputFile() {
  if (!temporary_path_.empty()) ::unlink(temporary_path_.c_str());
}

void OutputFile::finish() {
  if (path_.empty()) return;
  check(::fsync(fd()), "sync ", path_);
  if (temporary_path_.empty()) {
    const std::string temporary = temporary_path_beside(path_);
    check(::linkat(AT_FDCWD, cat("/proc/self/fd/", fd()).c_str(), AT_FDCWD, temporary.c_str(), AT_SYMLINK_FOLLOW),
          "create ", path_);
    temporary_path_ = temporary;
  }
  check(::rename(temporary_path_.c_str(), path_.c_str()), "create ", path_);
  temporary_path_.clear();
  sync_folder(std::filesystem::path(path_).parent_path());
}

}  // namespace forkd::forkctl
