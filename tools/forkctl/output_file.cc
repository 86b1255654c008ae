#include "tools/forkctl/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/random.h"

namespace forkd::forkctl {

OutputFile::OutputFile(const std::string& path) {
  namespace fs = std::filesystem;
  if (path == "-") {
    file_ = duplicate(STDOUT_FILENO);
  } else if (fs::exists(path) && !fs::is_regular_file(path)) {
    file_ = open_file(path, O_WRONLY);
  } else {
    path_ = fs::weakly_canonical(fs::absolute(path));
    const std::string draft = cat(path_, ".", random_id(), ".part");
    file_ = open_file(draft, O_WRONLY | O_CREAT | O_EXCL);
    draft_ = draft;
  }
  if (::isatty(fd()) != 0) fail(ErrorCode::invalid_argument, "an export is not text: name a file, or use a pipe");
}

OutputFile::~OutputFile() {
  if (!draft_.empty()) ::unlink(draft_.c_str());
}

void OutputFile::finish() {
  if (draft_.empty()) return;
  check(::fsync(fd()), "sync ", path_);
  check(::rename(draft_.c_str(), path_.c_str()), "create ", path_);
  draft_.clear();
  sync_folder(std::filesystem::path(path_).parent_path());
}

}  // namespace forkd::forkctl
