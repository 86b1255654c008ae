#pragma once

#include "forkd/host/disk_quota.h"
#include "forkd/sandbox/creator.h"
#include "forkd/snapshots/boot_upload.h"

namespace forkd::daemon {

// Makes a sandbox by booting a kernel that the client uploads.
struct Booter {
  Task<Created> boot(Call& call, Tenant& tenant, const proto::BootRequest& request) const;

  Creator& creator;
  pool::Launcher& launcher;
  SnapshotService& snapshots;
  DiskQuota& quota;
  BootUploads uploads;
};

}  // namespace forkd::daemon
