#include "guest-init/agent/hosts_file.h"

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "base/fields.h"

namespace forkd::guest {
namespace {

constexpr std::string_view own_line_mark = "# forkd rewrites this line in each clone";

bool names_localhost(std::string_view hosts) {
  while (!hosts.empty()) {
    std::string_view line = take_field(hosts, '\n');
    std::string words = cat(take_field(line, '#'), " ");
    std::ranges::replace(words, '\t', ' ');
    if (words.find(" localhost ") != std::string::npos) return true;
  }
  return false;
}

}  // namespace

void validate_hostname(std::string_view hostname) {
  const auto allowed = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' || c == '.' ||
           c == '_';
  };
  if (hostname.empty() || hostname.size() > HOST_NAME_MAX || !std::ranges::all_of(hostname, allowed)) {
    fail(ErrorCode::invalid_argument, "a host name must be 1 to ", HOST_NAME_MAX,
         " letters, digits, hyphens, underscores and dots");
  }
}

std::string with_localhost(std::string_view hosts) {
  if (names_localhost(hosts)) return std::string(hosts);
  return cat("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n", hosts);
}

std::string with_hostname(std::string_view hosts, std::string_view hostname) {
  std::string own_line = cat("127.0.1.1\t", hostname, "\t", own_line_mark, "\n");
  std::string result;
  result.reserve(hosts.size() + own_line.size() + 1);
  while (!hosts.empty()) {
    const std::string_view line = take_field(hosts, '\n');
    if (line.ends_with(own_line_mark)) {
      result += own_line;
      own_line.clear();
    } else {
      result += line;
      result += '\n';
    }
  }
  result += own_line;
  return result;
}

}  // namespace forkd::guest
