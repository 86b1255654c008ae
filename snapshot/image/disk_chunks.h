#pragma once

#include <functional>

#include "proto/api.pb.h"

namespace forkd::image {

// Compresses the blocks of a disk image that are not all zero, and passes them on in rising order.
void read_disk_chunks(int fd, const std::function<void(proto::DiskChunk)>& visit);

}  // namespace forkd::image
