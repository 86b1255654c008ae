#pragma once

#include <string>

#include "base/fd.h"

namespace forkd::forkctl {

// Where an export goes: standard output for "-", or a file that takes the path only once it is whole.
class OutputFile {
 public:
  explicit OutputFile(const std::string& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  int fd() const { return file_.get(); }
  void finish();

 private:
  std::string path_;            // Empty for a pipe or a device, which is written as it is.
  std::string temporary_path_;  // The file's name until finish(), if it has one.
  Fd file_;
};

}  // namespace forkd::forkctl
