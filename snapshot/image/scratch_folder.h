#pragma once

#include <cstdlib>
#include <string>

namespace forkd::image {

// Where large temporary files go. Not /tmp, which is often memory.
inline std::string scratch_folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != '\0' ? folder : "/var/tmp";
}

}  // namespace forkd::image
