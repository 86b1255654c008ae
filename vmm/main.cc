#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <exception>

#include "vmm/zygote.h"

int main() {
  constexpr int daemon_socket = 3;
  struct stat status{};
  if (::fstat(daemon_socket, &status) != 0 || !S_ISSOCK(status.st_mode)) {
    static_cast<void>(std::fputs("forkd-vmm " FORKD_VERSION " is started by forkd. Run forkd instead.\n", stderr));
    return 2;
  }
  // Whatever else was left open would end up inside the jail.
  ::close_range(daemon_socket + 1, ~0U, 0);
  try {
    forkd::vmm::run_zygote(forkd::Fd(daemon_socket));
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "forkd-vmm: %s\n", error.what()));
    return 1;
  }
}
