#pragma once

#include <boost/json/value.hpp>
#include <span>
#include <string>
#include <string_view>

// Lenient reading of others' JSON: what is missing, or has another type, is null or empty.
namespace forkd {

using Json = boost::json::value;

// Null if it is not JSON.
Json parse_or_null(std::string_view text);
const Json& member(const Json& parent, std::string_view key);
std::string text_member(const Json& parent, std::string_view key);
std::span<const Json> list_member(const Json& parent, std::string_view key);

}  // namespace forkd
