#pragma once

#include <filesystem>

#include "base/temp_folder.h"

namespace forkd::test {

// By default in /tmp, where the emulated host can write too.
struct TempDir : TempFolder {
  TempDir() : TempFolder(std::filesystem::temp_directory_path()) {}
};

}  // namespace forkd::test
