#include "tests/support/temp_dir.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace forkd::test {

TempDir::TempDir() : path_(std::filesystem::temp_directory_path() / "forkd-test-XXXXXX") {
  check(::mkdtemp(path_.data()) == nullptr ? -1 : 0, "create ", path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace forkd::test
