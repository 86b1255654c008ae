#pragma once

#include <array>
#include <cstdint>

#include "proto/snapshot.pb.h"
#include "snapshot/format/index.h"

// What the store and a bundle both read from a snapshot's description.
namespace forkd::snapshot {

// Zero for the memory of a snapshot that has only a disk.
inline uint32_t pages_of(const proto::SnapshotDescription& description, Space space) {
  if (space == Space::disk) return description.disk_bytes() / page_bytes;
  return description.machine_state().empty() ? 0 : description.shape().memory_bytes() / page_bytes;
}

// Its lists of runs, in the order in which they are stored and mapped.
inline auto parts_of(const proto::WorkingSet& set) {
  return std::array{&set.fork_reads(), &set.fork_writes(), &set.command_reads(), &set.command_writes(),
                    &set.warm_up_pages()};
}

}  // namespace forkd::snapshot
