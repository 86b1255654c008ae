#include "snapshot/store/snapshot_writer.h"

#include "base/random.h"
#include "proto/api.pb.h"
#include "proto/wire_limits.h"
#include "snapshot/store/record.h"
#include "snapshot/store/space_writer.h"

namespace forkd::snapshot {
namespace {

uint32_t whole_pages(uint64_t bytes, uint64_t limit, Space space) {
  if (bytes % page_bytes != 0 || bytes > limit) {
    fail(ErrorCode::invalid_argument, "a snapshot's ", name_of(space), " cannot have ", bytes,
         " bytes: it takes a multiple of 4 KiB up to ", format_size(limit));
  }
  return bytes / page_bytes;
}

}  // namespace

SnapshotWriter::SnapshotWriter(Store& store, std::shared_ptr<const Snapshot> parent, Inherit inherit)
    : store_(store),
      base_(std::move(parent)),
      inherit_(inherit),
      id_(random_id()),
      memory_(std::make_unique<SpaceWriter>(store.folder(), id_, Space::memory,
                                            inherit == Inherit::all ? base_.get() : nullptr)),
      disk_(std::make_unique<SpaceWriter>(store.folder(), id_, Space::disk, base_.get())) {}

SnapshotWriter::~SnapshotWriter() = default;

SpaceWriter& SnapshotWriter::writer(Space space) {
  if (!memory_) fail(ErrorCode::conflict, "snapshot ", id_, " is finished or has failed, and takes no more");
  return space == Space::memory ? *memory_ : *disk_;
}

// A step that failed may have been taken in part, so nothing can follow it. A full disk also gets its space back.
template <typename Step>
auto SnapshotWriter::abandon_on_failure(Step step) {
  try {
    return step();
  } catch (...) {
    memory_.reset();
    disk_.reset();
    throw;
  }
}

void SnapshotWriter::add_memory(uint64_t first_page, std::span<const std::byte> pages) {
  abandon_on_failure([&] { writer(Space::memory).add(first_page, pages); });
}

void SnapshotWriter::add_disk(uint64_t first_block, std::span<const std::byte> blocks) {
  abandon_on_failure([&] { writer(Space::disk).add(first_block, blocks); });
}

void SnapshotWriter::add_disk_chunk(const proto::DiskChunk& chunk) {
  abandon_on_failure([&] {
    if (chunk.first_block() < next_chunk_block_) {
      fail(ErrorCode::invalid_argument, "the disk chunk at block ", chunk.first_block(), " is out of order");
    }
    if (!is_frame_of(bytes_of(chunk.zstd()), chunk.blocks())) {
      fail(ErrorCode::invalid_argument, "the disk chunk at block ", chunk.first_block(),
           " is not one zstd frame that states the size of its 1 to ", max_chunk_pages, " blocks");
    }
    writer(Space::disk).add_encoded(chunk.first_block(), {bytes_of(chunk.zstd()), chunk.blocks(), Encoding::zstd});
    next_chunk_block_ = uint64_t{chunk.first_block()} + chunk.blocks();
  });
}

std::shared_ptr<const Snapshot> SnapshotWriter::finish(const proto::SnapshotDescription& description, Purpose purpose,
                                                       uint64_t room_bytes) {
  auto snapshot = abandon_on_failure([&] {
    const bool has_memory = !description.machine_state().empty();
    const uint32_t stated_pages = whole_pages(description.shape().memory_bytes(), max_memory_bytes, Space::memory);
    const uint32_t memory_pages = has_memory ? stated_pages : 0;
    const uint32_t disk_pages = whole_pages(description.disk_bytes(), max_disk_bytes, Space::disk);
    if (has_memory && memory_pages == 0) fail(ErrorCode::invalid_argument, "a machine state needs memory");

    proto::Manifest manifest;
    manifest.set_id(id_);
    *manifest.mutable_description() = description;
    std::shared_ptr<const Snapshot> root;
    if (base_) manifest.set_parent_id(replaces_base_ ? base_->parent_id() : base_->id());
    if (base_ && base_->has_memory() && inherit_ == Inherit::all) {
      if (memory_pages != base_->index(Space::memory).pages) {
        fail(ErrorCode::invalid_argument, "a child of snapshot ", base_->id(), " must have as much memory as it has");
      }
      root = base_->root();
      if (!root && !replaces_base_ && base_->record()->manifest.root_id().empty()) root = base_;
    }

    const auto stays = [&](const StoredFile& layer) {
      const Store::LayerNames names = store_.names_keeping(layer.name());
      return (root && root->record()->files.contains(layer.name())) ||
             (purpose == Purpose::commit ? names.owning : names.listing) != 0;
    };
    for (const Space space : both_spaces)
      writer(space).compact(stays, purpose != Purpose::pause, room_bytes / both_spaces.size());

    for (auto& layer : writer(Space::memory).finish(memory_pages, root.get())) {
      *manifest.add_memory_layers() = std::move(layer);
    }
    for (auto& layer : writer(Space::disk).finish(disk_pages, nullptr)) *manifest.add_disk_layers() = std::move(layer);

    return store_.add(std::move(manifest), root);
  });
  memory_.reset();
  disk_.reset();
  base_.reset();
  return snapshot;
}

std::shared_ptr<const Snapshot> SnapshotWriter::repack(Store& store, const std::shared_ptr<const Snapshot>& fresh,
                                                       const proto::SnapshotDescription& description) {
  SnapshotWriter twin(store, fresh);
  twin.replaces_base_ = true;
  for (const Space space : both_spaces) twin.writer(space).take_over_layers();
  twin.writer(Space::memory).repack(description.working_set());
  return twin.finish(description, Purpose::branch);
}

}  // namespace forkd::snapshot
