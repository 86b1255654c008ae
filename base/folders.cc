#include "base/folders.h"

#include <cstdlib>
#include <filesystem>

#include "base/error.h"

namespace forkd {

void make_folders(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) fail_errno(error.value(), cat("create ", path));
}

void make_folders_above(const std::string& path) {
  make_folders(std::filesystem::absolute(path).parent_path());
}

std::optional<std::string> user_cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache != '\0') return cat(cache, "/forkd");
  const char* home = std::getenv("HOME");
  if (home != nullptr && *home != '\0') return cat(home, "/.cache/forkd");
  return std::nullopt;
}

}  // namespace forkd
