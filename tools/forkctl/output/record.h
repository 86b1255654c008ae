#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

// What forkctl says about an object, before it becomes text or JSON.
namespace forkd::forkctl {

// Text shows these two as a size and a date. JSON shows both as plain numbers.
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

// Each returns one line, with its newline.
std::string to_json(const Record& record);
std::string to_json(const std::vector<Record>& records);

// These format text for people, with control characters escaped. to_text() gives a line for each field that is not
// empty, and `columns` are the keys that a table shows.
std::string to_text(const Record& record);
std::string to_table(const std::vector<Record>& records, const Row& columns);
std::string to_line(const std::vector<Value>& values);

}  // namespace forkd::forkctl
