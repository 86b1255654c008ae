#pragma once

#include "base/fd.h"

namespace forkd::vmm {

// Opens KVM, enters the jail, and forks a shell for each SpawnShell until the socket closes. A shell so starts out
// isolated and unprivileged without paying for either, and without an exec.
void run_zygote(Fd socket);

}  // namespace forkd::vmm
