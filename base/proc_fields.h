#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"

namespace forkd {

// The number on the line "NAME:   123 kB" of a file such as /proc/meminfo, without its unit. Zero if there is none.
inline uint64_t proc_field(std::string_view text, std::string_view name) {
  const std::string label = cat("\n", name, ":");
  const bool on_first_line = text.starts_with(std::string_view(label).substr(1));
  const size_t line = on_first_line ? 0 : text.find(label);
  if (line == std::string_view::npos) return 0;
  text.remove_prefix(std::min(text.find_first_not_of(" \t", text.find(':', line) + 1), text.size()));
  uint64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

}  // namespace forkd
