#pragma once

#include "base/fd.h"

// What a command under path boundaries loses, so that root cannot go around its mounts.
namespace forkd::guest {

// Throws if the kernel lacks Landlock.
Fd make_ruleset();
// A new process calls this while it is still root.
void give_up_privileges(int ruleset);

}  // namespace forkd::guest
