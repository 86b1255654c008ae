#pragma once

#include <vector>

#include "base/net/http_client.h"
#include "snapshot/transfer/reference.h"

namespace forkd::transfer {

// From registries.conf and certs.d, as skopeo reads them. `verify` is off for a registry that is marked insecure,
// and one that is blocked is ErrorCode::permission_denied.
TlsSettings read_registry_settings(const Reference& reference);

struct ImageLocation {
  Reference reference;
  bool insecure = false;
};
// Where registries.conf says to look for an image, in order: in each mirror, and last in its registry's `location`.
std::vector<ImageLocation> image_locations(const Reference& reference);

}  // namespace forkd::transfer
