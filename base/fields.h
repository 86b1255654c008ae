#pragma once

#include <string_view>

namespace forkd {

// Removes from `text` all up to and including the first separator, and returns what stood before it.
inline std::string_view take_field(std::string_view& text, char separator) {
  const std::string_view field = text.substr(0, text.find(separator));
  text.remove_prefix(field.size() < text.size() ? field.size() + 1 : field.size());
  return field;
}

}  // namespace forkd
