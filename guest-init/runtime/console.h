#pragma once

#include <string_view>

namespace forkd::guest {

// Writes one line to standard error, which in a guest is the serial console. Allocates nothing.
void log_line(std::string_view text) noexcept;

}  // namespace forkd::guest
