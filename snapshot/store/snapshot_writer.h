#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "snapshot/store/store.h"

namespace forkd::proto {
class DiskChunk;  // proto/api.pb.h
}

namespace forkd::snapshot {

class SpaceWriter;

// Writes one snapshot: its parent's contents, with the pages given here in their place. One thread at a time may use
// it. It never syncs. If it fails or is dropped unfinished, it leaves nothing behind.
class SnapshotWriter {
 public:
  enum class Inherit : uint8_t { all, disk };
  // Decides how much is copied out of the inherited layers that are mostly overwritten.
  enum class Purpose : uint8_t {
    pause,   // All of those that only the parent keeps on disk.
    branch,  // The same, but no more than the snapshot writes anyway, since the parent stays in use.
    commit,  // As a branch, and also those that names have only inherited, since this snapshot may outlive them.
  };

  // `parent` may be null, or have only a disk. `store` outlives the writer.
  SnapshotWriter(Store& store, std::shared_ptr<const Snapshot> parent, Inherit inherit = Inherit::all);
  SnapshotWriter(const SnapshotWriter&) = delete;
  SnapshotWriter& operator=(const SnapshotWriter&) = delete;
  ~SnapshotWriter();

  // Any number of whole pages, in any order, each page at most once. They are stored in the order given, but for
  // those that are zero.
  void add_memory(uint64_t first_page, std::span<const std::byte> pages);
  void add_disk(uint64_t first_block, std::span<const std::byte> blocks);
  // Stores a client's frame as it is. Chunks come in rising order.
  void add_disk_chunk(const proto::DiskChunk& chunk);

  // The snapshot has no name yet. Without a machine state it has only a disk. A page outside the sizes in
  // `description`, or one given twice, is ErrorCode::invalid_argument. Compaction takes no more than `room_bytes`, and
  // leaves the rest to a later snapshot.
  std::shared_ptr<const Snapshot> finish(const proto::SnapshotDescription& description,
                                         Purpose purpose = Purpose::pause, uint64_t room_bytes = UINT64_MAX);

  // A snapshot with the contents and the parent of `fresh`, in which those pages of description.working_set that
  // `fresh` added lie together. It shares no memory layer that `fresh` added, so that goes when `fresh` does.
  static std::shared_ptr<const Snapshot> repack(Store& store, const std::shared_ptr<const Snapshot>& fresh,
                                                const proto::SnapshotDescription& description);

 private:
  SpaceWriter& writer(Space space);
  template <typename Step>
  auto abandon_on_failure(Step step);

  Store& store_;
  std::shared_ptr<const Snapshot> base_;
  Inherit inherit_;
  bool replaces_base_ = false;  // Rather than being its child.
  std::string id_;
  std::unique_ptr<SpaceWriter> memory_;
  std::unique_ptr<SpaceWriter> disk_;
  uint64_t next_chunk_block_ = 0;
};

}  // namespace forkd::snapshot
