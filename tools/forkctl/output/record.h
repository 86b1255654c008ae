#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

// What forkctl says about an object, before it becomes text or JSON.
namespace forkd::forkctl {

// Both are plain numbers in JSON.
struct Bytes {
  uint64_t count;
};
struct UnixTime {
  uint64_t ns;
};

struct Field;
using Record = std::vector<Field>;
using Labels = std::map<std::string, std::string>;
using Row = std::vector<std::string>;
using Value = std::variant<std::string, bool, uint64_t, Bytes, UnixTime, Row, Labels, std::vector<Record>>;

struct Field {
  std::string key;
  Value value;
};

// One line each, with its newline.
std::string to_json(const Record& record);
std::string to_json(const std::vector<Record>& records);

// For people, without controls. The first has a line for each field that is not empty; `columns` are keys.
std::string to_text(const Record& record);
std::string to_table(const std::vector<Record>& records, const Row& columns);
std::string to_line(const std::vector<Value>& values);

}  // namespace forkd::forkctl
