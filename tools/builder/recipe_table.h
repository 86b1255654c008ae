#pragma once

#include <toml++/toml.h>

#include <optional>
#include <string>
#include <vector>

#include "base/error.h"

namespace forkd::builder {

// Typed access to one table of a TOML file. Every error names the file, the line and the key.
class RecipeTable {
 public:
  // `title` is how the file writes the table, as in "[[step]]", and empty for the top level.
  RecipeTable(const toml::table& table, const std::string& path, std::string title)
      : table_(table), path_(path), title_(std::move(title)) {}

  uint32_t line() const { return table_.source().begin.line; }
  bool has(std::string_view key) const { return table_.contains(key); }
  bool has_table(std::string_view key) const { return table_[key].is_table(); }
  bool has_list(std::string_view key) const { return table_[key].is_array(); }
  std::vector<std::string> keys() const;

  // Names the first key that is none of these. `top_level` are those that may have slipped below a table's heading.
  void allow_only(const std::vector<std::string_view>& known, const std::vector<std::string_view>& top_level) const;
  void require(std::string_view key) const;

  // Each gives nothing if the key is absent. A number or a truth value counts as text.
  std::optional<std::string> text(std::string_view key) const;
  // Works as text() does, but rejects an empty text.
  std::string word(std::string_view key) const;
  // A single text counts as a list with one element.
  std::vector<std::string> list(std::string_view key) const;
  std::optional<RecipeTable> table(std::string_view key) const;
  // [[key]], or a lone [key].
  std::vector<RecipeTable> tables(std::string_view key) const;

  // Returns what `parse` makes of the key's text. An error from `parse` is given the file, line and key.
  template <typename Parse>
  auto parsed(std::string_view key, Parse parse) const -> std::optional<decltype(parse(std::string()))> {
    const std::optional<std::string> given = text(key);
    if (!given) return std::nullopt;
    try {
      return parse(*given);
    } catch (const Error& error) {
      reject(key, error.what());
    }
  }

  [[noreturn]] void reject(std::string_view key, std::string_view problem) const;

 private:
  std::string text_of(std::string_view key, const toml::node& node) const;

  const toml::table& table_;
  const std::string& path_;
  std::string title_;
};

}  // namespace forkd::builder
