#pragma once

#include "pool/launcher.h"

namespace forkd::pool {

struct ParkedVm {
  Launched launched;  // Its VM is on no loop.
  uint64_t private_bytes = 0;
};

// Finishes the launch, and stops the guest where a claim can quickly start it again. A VM that nobody has asked for
// counts towards no quota, so it fails if its guest takes long or writes much.
Task<ParkedVm> park(Launch& launch, bool unasked);

// The VM joins this loop, and its guest is told to run. Throws if it has died.
Launch unpark(Launched parked, const Executor& loop);

}  // namespace forkd::pool
