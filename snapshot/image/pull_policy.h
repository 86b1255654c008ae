#pragma once

#include "snapshot/transfer/reference.h"

namespace forkd::image {

// Throws ErrorCode::permission_denied if containers' policy.json rejects the image, or wants it signed: forkd verifies
// no signatures. Without that file, any image is allowed.
void require_allowed_by_policy(const transfer::Reference& reference);

}  // namespace forkd::image
