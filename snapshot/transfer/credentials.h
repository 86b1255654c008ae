#pragma once

#include <functional>
#include <optional>
#include <string>

#include "snapshot/transfer/reference.h"

namespace forkd::transfer {

struct Credentials {
  std::string basic;           // USER:PASSWORD in Base64.
  std::string identity_token;  // An OAuth refresh token, which is preferred.
};

// What `skopeo login`, `podman login` or `docker login` has stored, in a file or with a credential helper.
std::optional<Credentials> find_credentials(const Reference& reference,
                                            const std::function<void(std::string_view)>& notify);

}  // namespace forkd::transfer
