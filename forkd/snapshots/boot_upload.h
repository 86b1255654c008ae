#pragma once

#include "forkd/rpc/call.h"
#include "pool/launcher.h"
#include "snapshot/store/store.h"

namespace forkd::daemon {

// Throws if the request is wrong.
proto::SnapshotDescription describe_boot(const proto::BootRequest& request, const proto::CpuModel& cpu);

// Receives what a client uploads for a boot.
struct BootUploads {
  // Stores the BootParts that follow the request, if they fit in `room_bytes`. The disk is that of `stored`, unless
  // that is null.
  Task<pool::BootFiles> receive(Call& call, const proto::SnapshotDescription& description, pool::SnapshotPtr stored,
                                uint64_t room_bytes) const;

  snapshot::Store& store;
  Workers& workers;
  std::string folder;  // For the kernel and the initramfs.
};

}  // namespace forkd::daemon
