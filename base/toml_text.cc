#include "base/toml_text.h"

#include <array>
#include <charconv>

#include "base/error.h"

namespace forkd {

toml::table parse_toml(std::string_view text, const std::string& path) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const bool is_encoding = error.description().find("utf-8") != std::string_view::npos;
    fail(ErrorCode::invalid_argument, path, ", line ", error.source().begin.line, ": ", error.description(),
         is_encoding ? "; save the file as UTF-8" : "");
  }
}

std::optional<std::string> scalar_text(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  if (const auto* number = node.as_integer()) return cat(number->get());
  if (const auto* number = node.as_floating_point()) {
    std::array<char, 32> digits{};
    return std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), number->get()).ptr);
  }
  return std::nullopt;
}

}  // namespace forkd
