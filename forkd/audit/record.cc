#include "forkd/audit/record.h"

#include <fmt/chrono.h>

#include <boost/json/serialize.hpp>
#include <boost/locale/utf.hpp>

#include "base/text.h"
#include "base/units.h"

namespace forkd::audit {
namespace {

// The serialiser escapes the C0 controls, and passes on all other bytes without a look. Those are always in strings.
void append_as_ascii(std::string& out, std::string_view json) {
  namespace utf = boost::locale::utf;
  for (const char* next = json.begin(); next != json.end();) {
    if (*next >= ' ' && *next <= '~') {
      out += *next++;
      continue;
    }
    const char* after = next;
    const utf::code_point letter = utf::utf_traits<char>::decode(after, json.end());
    if (!utf::is_valid_codepoint(letter)) {
      out += cat("\\\\x", to_hex({next++, 1}));
      continue;
    }
    std::u16string units;
    utf::utf_traits<char16_t>::encode(letter, std::back_inserter(units));
    for (const char16_t unit : units) out += fmt::format("\\u{:04x}", static_cast<uint16_t>(unit));
    next = after;
  }
}

}  // namespace

std::string time_text(uint64_t unix_ns) {
  const auto seconds = static_cast<std::time_t>(unix_ns / std::nano::den);
  return fmt::format("{:%FT%T}.{:06}Z", fmt::gmtime(seconds), unix_ns % std::nano::den / std::milli::den);
}

std::string make_record(std::string_view tenant, std::string_view kind, const Fields& fields) {
  std::string record = cat(R"({"time":")", time_text(unix_time_ns()), R"(","tenant":)");
  append_as_ascii(record, boost::json::serialize(boost::json::string_view(tenant)));
  record += cat(R"(,"kind":")", kind, fields.empty() ? "\"" : "\",");
  append_as_ascii(record, std::string_view(boost::json::serialize(fields)).substr(1));
  return record;
}

void append_line(std::string& lines, uint64_t number, std::string_view record) {
  lines += cat(R"({"v":)", format_version, R"(,"seq":)", number, ",", record.substr(1), "\n");
}

}  // namespace forkd::audit
