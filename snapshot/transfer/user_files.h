#pragma once

#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/text.h"

// Where container tools keep a user's settings.
namespace forkd::transfer {

inline std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

inline std::string in_home(std::string_view path) {
  return cat(variable("HOME").value_or("/nonexistent"), "/", path);
}

// Nothing if the file is missing, or is not ours to read.
inline std::optional<std::string> read_if_readable(const std::string& path) {
  if (::access(path.c_str(), R_OK) != 0) return std::nullopt;
  return read_file(path);
}

}  // namespace forkd::transfer
