#pragma once

#include <string>
#include <string_view>

#include "base/text.h"
#include "forkd/tenants.h"

namespace forkd::fleet {

constexpr size_t node_tag_length = 8;

// What the ID of each sandbox on the node starts with, so that any gateway can tell where it is.
inline std::string node_tag(std::string_view node_name) {
  return to_hex(daemon::sha256(node_name)).substr(0, node_tag_length);
}

}  // namespace forkd::fleet
