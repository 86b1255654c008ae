#pragma once

#include "forkd/api/ask.h"
#include "forkd/host/disk_quota.h"
#include "forkd/volumes/catalog.h"

namespace forkd::daemon {

// The calls about volumes. They run on the home loop.
struct VolumeCalls {
  // For `create_volume` and `import_volume`.
  Task<> make(const Ask& ask) const;
  Task<> list(const Ask& ask) const;
  Task<> send(const Ask& ask) const;
  Task<> remove(const Ask& ask) const;

  volumes::Catalog& catalog;
  DiskQuota& quota;
  Workers& workers;

 private:
  Task<volumes::Lease> lease(const Ask& ask, const proto::VolumeRef& request, volumes::Access access,
                             std::string holder) const;
  Task<> receive_data(Call& call, int file, uint64_t size_bytes) const;
};

}  // namespace forkd::daemon
