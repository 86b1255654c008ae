#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// How HTTP and E2B spell values.
namespace forkd::http {

// A % that starts no escape stands for itself.
std::string percent_decoded(std::string_view text);
// The values of a repeated name are joined by commas.
std::map<std::string, std::string> parse_query(std::string_view query);

// Without the blanks around each part, and without empty parts.
std::vector<std::string> split(std::string_view text, char separator);

// RFC 3339. Parsing throws, and takes a time before 1970 for 1970.
std::string format_time(int64_t unix_ns);
uint64_t parse_time(const std::string& text);

// JSON holds only UTF-8, and a guest chooses bytes. Text that is not comes back escaped.
std::string as_utf8(std::string_view bytes);

}  // namespace forkd::http
