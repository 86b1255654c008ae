#pragma once

#include <string_view>

namespace forkd {

// The PATH of a guest's commands, unless their image or their caller sets one.
constexpr std::string_view default_guest_path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

// Where a build's step finds its secrets. It is in memory, so it ends with the step's VM.
constexpr std::string_view guest_secrets_folder = "/run/secrets";

}  // namespace forkd
