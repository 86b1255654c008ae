#pragma once

#include <optional>
#include <string>

namespace forkd {

// As `mkdir -p`.
void make_folders(const std::string& path);
// The same for the folder that is to hold `path`.
void make_folders_above(const std::string& path);

// Where forkd keeps this user's caches. Nothing if the environment names neither a cache nor a home.
std::optional<std::string> user_cache_folder();

}  // namespace forkd
