#include <boost/json.hpp>

#include "base/text.h"
#include "tools/forkctl/output/record.h"

namespace forkd::forkctl {
namespace {

struct JsonConverter {
  boost::json::value operator()(const Record& record) const {
    boost::json::object object;
    for (const Field& field : record) object[field.key] = std::visit(*this, field.value);
    return object;
  }
  boost::json::value operator()(const std::vector<Record>& records) const {
    boost::json::array array;
    for (const Record& record : records) array.push_back((*this)(record));
    return array;
  }
  boost::json::value operator()(Bytes bytes) const { return bytes.count; }
  boost::json::value operator()(UnixTime time) const { return time.ns; }
  template <typename Plain>
  boost::json::value operator()(const Plain& plain) const {
    return boost::json::value_from(plain);
  }
};

// JSON lets U+007F to U+009F stand as they are, but a terminal takes them for controls.
std::string json_line(const boost::json::value& value) {
  std::string line;
  for (const char c : boost::json::serialize(value)) {
    const bool high_control = line.ends_with('\xc2') && static_cast<uint8_t>(c) <= 0x9f;
    if (high_control) line.pop_back();
    if (high_control || c == '\x7f') {
      line += "\\u00" + to_hex({&c, 1});
    } else {
      line += c;
    }
  }
  return line + "\n";
}

}  // namespace

std::string to_json(const Record& record) {
  return json_line(JsonConverter()(record));
}

std::string to_json(const std::vector<Record>& records) {
  return json_line(JsonConverter()(records));
}

}  // namespace forkd::forkctl
