#pragma once

#include <filesystem>
#include <string>

#include "base/error.h"
#include "snapshot/image/scratch_folder.h"

namespace forkd::bench {

// A folder in $TMPDIR, or else in /var/tmp, which goes with this object.
class WorkFolder {
 public:
  WorkFolder() : path_(image::scratch_folder() + "/forkd.XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) fail_errno(errno, cat("create ", path_));
  }
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;
  ~WorkFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return cat(path_, "/", name); }

 private:
  std::string path_;
};

}  // namespace forkd::bench
