#include <algorithm>
#include <array>
#include <cctype>
#include <ctime>

#include "base/text.h"
#include "base/units.h"
#include "tools/forkctl/output/record.h"
#include "tools/forkctl/output/terminal.h"

namespace forkd::forkctl {
namespace {

struct TextConverter {
  std::string operator()(const std::string& text) const { return text; }
  std::string operator()(bool flag) const { return flag ? "yes" : "no"; }
  std::string operator()(uint64_t number) const { return cat(number); }
  std::string operator()(Bytes bytes) const { return format_size(bytes.count); }
  std::string operator()(UnixTime time) const {
    if (time.ns == 0) return "";
    const auto seconds = static_cast<time_t>(time.ns / std::nano::den);
    tm local{};
    std::array<char, 32> text{};
    return {text.data(), std::strftime(text.data(), text.size(), "%F %T", ::localtime_r(&seconds, &local))};
  }
  std::string operator()(const Row& words) const {
    std::string text;
    for (const std::string& word : words) text += cat(text.empty() ? "" : ",", word);
    return text;
  }
  std::string operator()(const Labels& labels) const {
    Row words;
    for (const auto& [key, value] : labels) words.push_back(cat(key, "=", value));
    return (*this)(words);
  }
  // Nested records do not fit in one cell, so the caller prints them separately.
  std::string operator()(const std::vector<Record>& /*records*/) const { return ""; }
};

// The unit in a key is for programs. People see it in the value.
std::string heading(std::string key) {
  for (const std::string_view unit : {"_bytes", "_unix_ns"}) {
    if (key.ends_with(unit)) key.resize(key.size() - unit.size());
  }
  return key;
}

std::string aligned(std::vector<Row> rows) {
  std::vector<size_t> widths;
  for (Row& row : rows) {
    widths.resize(row.size());
    for (size_t column = 0; column < row.size(); ++column) {
      // A newline in a label must not pass for another row.
      std::ranges::replace_if(row[column], [](char c) { return c == '\n' || c == '\t'; }, ' ');
      row[column] = without_controls(row[column]);
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (Row& row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      row[column].resize(widths[column] + 2, ' ');
      line += row[column];
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace

std::string to_text(const Record& record) {
  std::vector<Row> rows;
  for (const Field& field : record) {
    std::string text = std::visit(TextConverter(), field.value);
    if (!text.empty()) rows.push_back({heading(field.key) + ":", std::move(text)});
  }
  return aligned(std::move(rows));
}

std::string to_table(const std::vector<Record>& records, const Row& columns) {
  std::vector<Row> rows(1);
  for (const std::string& key : columns) {
    std::string& title = rows[0].emplace_back(heading(key));
    std::ranges::transform(title, title.begin(), [](unsigned char c) { return std::toupper(c); });
  }
  for (const Record& record : records) {
    Row& row = rows.emplace_back();
    for (const std::string& key : columns) {
      const auto field = std::ranges::find(record, key, &Field::key);
      row.push_back(field == record.end() ? "" : std::visit(TextConverter(), field->value));
    }
  }
  return aligned(std::move(rows));
}

std::string to_line(const std::vector<Value>& values) {
  std::vector<Row> rows(1);
  for (const Value& value : values) rows[0].push_back(std::visit(TextConverter(), value));
  return aligned(std::move(rows));
}

}  // namespace forkd::forkctl
