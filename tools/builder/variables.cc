#include "tools/builder/variables.h"

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/error.h"
#include "proto/guest_path.h"
#include "proto/wire_limits.h"

namespace forkd::builder {
namespace {

class Expander {
 public:
  Expander(std::string_view text, const VariableValues& values) : rest_(text), values_(values) {}

  // Reads to the end of the text, or within braces to the one that closes them.
  std::string take_text(int depth) {
    std::string text;
    while (depth == 0 ? !rest_.empty() : !skip("}")) {
      if (rest_.empty()) fail_form();
      if (skip("\\$")) {
        text += '$';
      } else if (skip("${")) {
        text += take_braced(depth + 1);
      } else if (skip("$")) {
        const std::string_view name = take_name();
        text += name.empty() ? "$" : value_of(name).value_or("");
      } else {
        text += rest_.front();
        rest_.remove_prefix(1);
      }
      // A few values that each repeat the one before would otherwise fill the memory.
      if (text.size() > max_agent_message_bytes) {
        fail(ErrorCode::invalid_argument, "a variable expands to more than ", format_size(max_agent_message_bytes));
      }
    }
    return text;
  }

 private:
  [[noreturn]] static void fail_form() {
    fail(ErrorCode::invalid_argument,
         "`${` must begin ${NAME}, ${NAME:-WORD} or ${NAME:+WORD}; write \\$ for a plain dollar sign");
  }

  bool skip(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  std::string_view take_name() {
    if (!rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_.front())) != 0) return {};
    const auto* end = std::ranges::find_if(rest_, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
    const std::string_view name(rest_.begin(), end);
    rest_.remove_prefix(name.size());
    return name;
  }

  std::optional<std::string> value_of(std::string_view name) const {
    const auto found = values_.find(name);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  }

  std::string take_braced(int depth) {
    constexpr int max_depth = 16;
    const std::string_view name = take_name();
    if (name.empty() || depth > max_depth) fail_form();
    std::optional<std::string> value = value_of(name);
    if (skip("}")) return value.value_or("");
    if (skip(":") && value == "") value.reset();
    if (skip("-")) return value.value_or(take_text(depth));
    if (!skip("+")) fail_form();
    const std::string word = take_text(depth);
    return value ? word : "";
  }

  std::string_view rest_;
  const VariableValues& values_;
};

}  // namespace

std::string expand_value(std::string_view text, const VariableValues& values) {
  return Expander(text, values).take_text(0);
}

Variables expand_variables(const Variables& added, const Variables& inherited) {
  VariableValues values{{"PATH", std::string(default_guest_path)}};
  const auto split = [](const std::string& variable) {
    const size_t equals = variable.find('=');
    return std::pair(variable.substr(0, equals), variable.substr(equals + 1));
  };
  for (const std::string& variable : inherited) values[split(variable).first] = split(variable).second;
  Variables expanded;
  for (const std::string& variable : added) {
    const auto [name, text] = split(variable);
    const std::string value = expand_value(text, values);
    values[name] = value;
    expanded.Add(cat(name, "=", value));
  }
  return expanded;
}

}  // namespace forkd::builder
