#include "tools/builder/recipe_table.h"

#include <algorithm>

#include "base/toml_text.h"

namespace forkd::builder {

std::vector<std::string> RecipeTable::keys() const {
  std::vector<std::string> found;
  for (const auto& [key, node] : table_) found.emplace_back(key.str());
  std::ranges::stable_sort(found, {}, [&](const std::string& key) { return table_.find(key)->first.source().begin; });
  return found;
}

void RecipeTable::allow_only(const std::vector<std::string_view>& known,
                             const std::vector<std::string_view>& top_level) const {
  for (const std::string& key : keys()) {
    if (std::ranges::count(known, key) != 0) continue;
    std::string problem = cat("there is no such key", title_.empty() ? "" : " in ", title_, "; there are ");
    for (const std::string_view each : known) problem += cat(each == known.front() ? "" : ", ", each);
    if (std::ranges::count(top_level, key) != 0) problem += ". For the whole recipe, move it above the first [table]";
    reject(key, problem);
  }
}

void RecipeTable::require(std::string_view key) const {
  if (!has(key)) reject(key, cat(title_, " needs it"));
}

void RecipeTable::reject(std::string_view key, std::string_view problem) const {
  const auto found = table_.find(key);
  fail(ErrorCode::invalid_argument, path_, ", line ", found == table_.end() ? line() : found->first.source().begin.line,
       ", key ", key, ": ", problem);
}

std::string RecipeTable::text_of(std::string_view key, const toml::node& node) const {
  std::optional<std::string> given = scalar_text(node);
  if (!given) reject(key, "it must be a string or a number");
  if (given->find('\0') != std::string::npos) reject(key, "it must not hold a NUL");
  return std::move(*given);
}

std::optional<std::string> RecipeTable::text(std::string_view key) const {
  if (!has(key)) return std::nullopt;
  return text_of(key, *table_.get(key));
}

std::string RecipeTable::word(std::string_view key) const {
  const std::optional<std::string> given = text(key);
  if (given && given->empty()) reject(key, "it is empty");
  return given.value_or("");
}

std::vector<std::string> RecipeTable::list(std::string_view key) const {
  std::vector<std::string> words;
  if (has_list(key)) {
    for (const toml::node& element : *table_[key].as_array()) words.push_back(text_of(key, element));
  } else if (has(key)) {
    words.push_back(word(key));
  }
  return words;
}

std::optional<RecipeTable> RecipeTable::table(std::string_view key) const {
  if (!has(key)) return std::nullopt;
  if (!has_table(key)) reject(key, cat("it must be one table, as in [", key, "]"));
  return RecipeTable(*table_[key].as_table(), path_, cat("[", key, "]"));
}

std::vector<RecipeTable> RecipeTable::tables(std::string_view key) const {
  std::vector<RecipeTable> found;
  const auto add = [&](const toml::node& node) {
    if (!node.is_table()) reject(key, cat("it must be tables, each headed [[", key, "]]"));
    found.emplace_back(*node.as_table(), path_, cat("[[", key, "]]"));
  };
  if (has_list(key)) {
    for (const toml::node& element : *table_[key].as_array()) add(element);
  } else if (has(key)) {
    add(*table_.get(key));
  }
  return found;
}

}  // namespace forkd::builder
