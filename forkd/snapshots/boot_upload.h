#pragma once

#include "forkd/host/host.h"
#include "forkd/rpc/call.h"

namespace forkd::daemon {

// Throws if the request is wrong.
proto::SnapshotDescription describe_boot(const proto::BootRequest& request, const proto::CpuModel& cpu);

// Stores the BootParts that follow the request, if they fit in `room_bytes`. The disk is that of `stored`, unless
// that is null.
Task<pool::BootFiles> receive_boot_files(Call& call, const proto::SnapshotDescription& description,
                                         pool::SnapshotPtr stored, uint64_t room_bytes, Host& host);

}  // namespace forkd::daemon
