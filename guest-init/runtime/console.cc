#include "guest-init/runtime/console.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>

namespace forkd::guest {

void log_line(std::string_view text) noexcept {
  const auto part = [](std::string_view bytes) { return iovec{const_cast<char*>(bytes.data()), bytes.size()}; };
  const std::array parts{part("forkd-init: "), part(text), part("\n")};
  [[maybe_unused]] const ssize_t written = ::writev(STDERR_FILENO, parts.data(), parts.size());
}

}  // namespace forkd::guest
