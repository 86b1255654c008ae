#pragma once

#include <charconv>
#include <limits>
#include <optional>
#include <string_view>

namespace forkd {

// Nothing unless the whole text is a decimal number within the bounds. It may have no blank and no plus sign.
template <typename Number>
std::optional<Number> parse_number(std::string_view text, Number least = std::numeric_limits<Number>::lowest(),
                                   Number most = std::numeric_limits<Number>::max()) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  // NaN is within no bounds.
  if (error == std::errc() && end == text.data() + text.size() && value >= least && value <= most) return value;
  return std::nullopt;
}

}  // namespace forkd
