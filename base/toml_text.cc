#include "base/toml_text.h"

#include <iconv.h>

#include <array>
#include <charconv>
#include <memory>

#include "base/error.h"

namespace forkd {
namespace {

// As PowerShell writes it. If it is broken it stays as it is, and the parser names the line.
std::string from_utf16(std::string bytes) {
  iconv_t opened = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(opened) == -1) return bytes;
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, ::iconv_close);
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size(), out_left = text.size();
  if (::iconv(converter.get(), &in, &in_left, &out, &out_left) == SIZE_MAX) return bytes;
  text.resize(text.size() - out_left);
  return text;
}

}  // namespace

std::string plain_text(std::string_view bytes) {
  constexpr std::string_view utf8_mark = "\xef\xbb\xbf";
  std::string decoded(bytes.substr(bytes.starts_with(utf8_mark) ? utf8_mark.size() : 0));
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) decoded = from_utf16(std::move(decoded));
  // The parser takes CR LF, but would leave the CR in a script of several lines.
  std::string text;
  char previous = 0;
  for (const char c : decoded) {
    if (c != '\n' || previous != '\r') text += c == '\r' ? '\n' : c;
    previous = c;
  }
  return text;
}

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
