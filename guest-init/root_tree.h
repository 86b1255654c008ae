#pragma once

// For modules.cc, until that moves into boot/.
#include "guest-init/boot/root_tree.h"
