#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

// How HTTP writes values in URLs and header fields.
namespace forkd::http {

// A % that starts no escape stands for itself.
std::string percent_decoded(std::string_view text);
// The values of a repeated name are joined by commas.
std::map<std::string, std::string> parse_query(std::string_view query);

// Trims the blanks around each part, and leaves out empty parts.
std::vector<std::string> split(std::string_view text, char separator);

}  // namespace forkd::http
