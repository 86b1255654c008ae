#pragma once

#include <toml++/toml.h>

#include <optional>
#include <string>
#include <string_view>

// Reads TOML, for recipes, the daemon's configuration and registries.conf.
namespace forkd {

// Errors name `path` and the line.
toml::table parse_toml(std::string_view text, const std::string& path);

// A string as it is, and a number or truth value as text. Nothing for any other node.
std::optional<std::string> scalar_text(const toml::node& node);

}  // namespace forkd
