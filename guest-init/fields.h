#pragma once

// For module_index.cc, until that moves into boot/.
#include "guest-init/runtime/fields.h"
