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
using Value =
    std::variant<std::string, bool, uint64_t, Bytes, UnixTime, std::vector<std::string>, Labels, std::vector<Record>>;

struct Field {
  std::string key;
  Value value;
};

// One line each, with its newline.
std::string to_json(const Record& record);
std::string to_json(const std::vector<Record>& records);

}  // namespace forkd::forkctl
