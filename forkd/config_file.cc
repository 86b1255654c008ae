#include <toml++/toml.h>

#include <charconv>

#include "base/file.h"
#include "forkd/settings.h"

namespace forkd::daemon {
namespace {

std::string scalar_text(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* flag = node.as_boolean()) return flag->get() ? "true" : "false";
  if (const auto* number = node.as_integer()) return cat(number->get());
  if (const auto* number = node.as_floating_point()) {
    std::array<char, 32> digits{};
    return {digits.data(), std::to_chars(digits.begin(), digits.end(), number->get()).ptr};
  }
  fail(ErrorCode::invalid_argument, "it must be a string, a number, true or false");
}

// A list reaches its setter as words.
std::string list_text(const toml::array& list) {
  std::string words;
  for (const toml::node& element : list) words += scalar_text(element) + " ";
  return words;
}

void apply_table(const std::string& path, const toml::table& table, std::vector<std::string> key, Settings& settings) {
  key.emplace_back();
  for (const auto& [name, node] : table) {
    key.back() = name.str();
    if (const toml::table* inner = node.as_table()) {
      apply_table(path, *inner, key, settings);
      continue;
    }
    try {
      const bool is_list = node.is_array() && key == std::vector<std::string>{"network", "limit"};
      settings.set(key, is_list ? list_text(*node.as_array()) : scalar_text(node));
    } catch (const Error& error) {
      std::string dotted;
      for (const std::string& part : key) dotted += cat(dotted.empty() ? "" : ".", printable(part));
      fail(error.code(), path, ", line ", name.source().begin.line, ", key ", dotted, ": ", error.what());
    }
  }
}

}  // namespace

void read_config_file(const std::string& path, Settings& settings) {
  try {
    apply_table(path, toml::parse(read_file(path)), {}, settings);
  } catch (const toml::parse_error& error) {
    fail(ErrorCode::invalid_argument, path, ", line ", error.source().begin.line, ": ", error.description());
  }
}

}  // namespace forkd::daemon
