#pragma once

#include <sys/types.h>

#include "base/fd.h"
#include "guest-init/runtime/machine.h"
#include "proto/files.pb.h"

namespace forkd::guest {

// A child of the agent that carries out one file request. It belongs to the workload, so it has a command's rights,
// limits and view of the files, and whatever blocks it blocks nothing else.
struct FileWorker {
  pid_t pid = -1;
  // Takes packets of FileItems, and gives packets of GuestMessage whose items cost at most data_chunk_bytes.
  Fd socket;
};

FileWorker start_file_worker(const proto::FileRequest& request, Workload& workload);

}  // namespace forkd::guest
