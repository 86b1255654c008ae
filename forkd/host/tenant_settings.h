#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "pool/admission.h"
#include "snapshot/store/snapshot_name.h"

namespace forkd::daemon {

struct TenantSettings {
  std::optional<uid_t> uid;
  bool admin = false;
  std::string sharing_group;
  std::vector<std::string> key_digests;
  pool::Quota quota;
};

inline void check_tenant_name(const std::string& name) {
  if (!snapshot::is_name_part(name)) {
    fail(ErrorCode::invalid_argument,
         "a tenant's name has up to 64 letters, digits, '.', '_' and '-', and starts with a letter or digit");
  }
}

}  // namespace forkd::daemon
