#include "base/temp_folder.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace forkd {

std::string scratch_folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/var/tmp";
}

TempFolder::TempFolder(const std::string& parent) : path_(parent + "/forkd.XXXXXX") {
  if (::mkdtemp(path_.data()) == nullptr) check(-1, "create a folder in ", parent);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace forkd
