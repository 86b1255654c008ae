#pragma once

#include <string_view>

namespace forkd {

// Builders keep each step's disk as a snapshot named TENANT@build-cache:KEY.
constexpr std::string_view build_cache_infix = "@build-cache:";

inline bool is_build_cache_name(std::string_view name) {
  return name.find(build_cache_infix) != std::string_view::npos;
}

}  // namespace forkd
