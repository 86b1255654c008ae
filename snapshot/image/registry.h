#pragma once

#include <string>
#include <string_view>

#include "snapshot/image/manifest.h"

namespace forkd::image {

constexpr std::string_view registry_scheme = "docker://";

// Downloads an image with skopeo, which brings the user's credentials, mirrors and signature policy. `reference`
// begins with the scheme. The layers stay packed, in files that have no name by the time this returns.
ContainerImage pull_image(const std::string& reference);

// The digest of the manifest that pull_image() would take now.
std::string resolve_digest(const std::string& reference);

}  // namespace forkd::image
