#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "forkd/http/encoding.h"

// How E2B's API writes times and text.
namespace forkd::e2b {

using http::split;

// Both use RFC 3339. Parsing throws for anything else, and takes a time before 1970 for 1970.
std::string format_time(int64_t unix_ns);
uint64_t parse_time(const std::string& text);

// JSON holds only UTF-8, but a guest can choose any bytes. Text that is not UTF-8 comes back escaped.
std::string as_utf8(std::string_view bytes);

}  // namespace forkd::e2b
