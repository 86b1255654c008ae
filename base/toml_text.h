#pragma once

#include <toml++/toml.h>

#include <optional>
#include <string>
#include <string_view>

// Reads TOML as editors save it, for recipes and for the daemon's configuration.
namespace forkd {

// UTF-8 with LF for line ends, from that or UTF-16, with any line ends and with or without a byte order mark.
std::string plain_text(std::string_view bytes);

// Errors name `path` and the line.
toml::table parse_toml(std::string_view text, const std::string& path);

// A string as it is, and a number or truth value as text. Nothing for any other node.
std::optional<std::string> scalar_text(const toml::node& node);

}  // namespace forkd
