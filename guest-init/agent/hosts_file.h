#pragma once

#include <string>
#include <string_view>

// The text of /etc/hosts. One marked line in it is the agent's, and all others are the user's.
namespace forkd::guest {

// Throws unless the kernel and /etc/hosts can both hold the name.
void validate_hostname(std::string_view hostname);

// Adds the usual lines for localhost, unless a line names it.
std::string with_localhost(std::string_view hosts);

// Replaces the agent's line, or adds it.
std::string with_hostname(std::string_view hosts, std::string_view hostname);

}  // namespace forkd::guest
