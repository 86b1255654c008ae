#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace forkd {

namespace detail {
inline void append(std::string& out, std::string_view text) {
  out += text;
}
template <std::integral Number>
void append(std::string& out, Number number) {
  out += std::to_string(number);
}
}  // namespace detail

// Joins strings and integers.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  (detail::append(out, parts), ...);
  return out;
}

std::string lower_case(std::string text);
std::string to_hex(std::string_view bytes);

// Makes untrusted text safe for one line of a log or terminal: all but printable ASCII becomes \xNN.
std::string printable(std::string_view text);

}  // namespace forkd
