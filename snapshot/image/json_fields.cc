#include "snapshot/image/json_fields.h"

#include <boost/json/parse.hpp>

namespace forkd {

Json parse_or_null(std::string_view text) {
  boost::json::error_code ignored;
  return boost::json::parse(text, ignored);
}

const Json& member(const Json& parent, std::string_view key) {
  static const Json null;
  const Json* found = parent.is_object() ? parent.get_object().if_contains(key) : nullptr;
  return found == nullptr ? null : *found;
}

std::string text_member(const Json& parent, std::string_view key) {
  const Json& value = member(parent, key);
  return value.is_string() ? std::string(value.get_string().subview()) : "";
}

std::span<const Json> list_member(const Json& parent, std::string_view key) {
  const Json& value = member(parent, key);
  if (!value.is_array()) return {};
  return {value.get_array().data(), value.get_array().size()};
}

}  // namespace forkd
