#pragma once

#include "tests/soak/world.h"

namespace forkd::test {

// Runs a whole soak against a daemon of its own, and prints its seed and counts. docs/soak.md has the method.
void soak(const Guests& guests, const Plan& plan);

}  // namespace forkd::test
