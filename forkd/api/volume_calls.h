#pragma once

#include "forkd/api/call_context.h"
#include "forkd/host/disk_quota.h"
#include "forkd/volumes/catalog.h"

namespace forkd::daemon {

// The calls about volumes. They run on the home loop.
struct VolumeCalls {
  // For `create_volume` and `import_volume`.
  Task<> make(const CallContext& context) const;
  Task<> list(const CallContext& context) const;
  Task<> send(const CallContext& context) const;
  Task<> remove(const CallContext& context) const;

  volumes::Catalog& catalog;
  DiskQuota& quota;
  Workers& workers;

 private:
  Task<volumes::Lease> lease(const CallContext& context, const proto::VolumeRef& request, volumes::Access access,
                             std::string holder) const;
  Task<> receive_data(Call& call, int file, uint64_t size_bytes) const;
};

}  // namespace forkd::daemon
