#pragma once

#include <string>
#include <vector>

#include "base/fd.h"

namespace forkd::vmm {

struct ZygoteOptions {
  bool own_cores = false;
  std::vector<std::string> enclosing_groups;  // The cgroups whose memory limits count.
};

// Opens KVM, enters the jail, and forks a shell for each SpawnShell until the socket closes. A shell so starts out
// isolated and unprivileged without paying for either, and without an exec.
void run_zygote(Fd socket, const ZygoteOptions& options);

}  // namespace forkd::vmm
