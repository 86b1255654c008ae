#include "pool/vm_changes.h"

#include "base/disk_space.h"
#include "base/file.h"
#include "pool/admission.h"
#include "pool/secret_scan.h"
#include "snapshot/format/description.h"
#include "snapshot/store/data_folder.h"

namespace forkd::pool {
namespace {

constexpr uint64_t pages_per_copy = 256;

proto::SavedVm read_saved_vm(int file, const proto::SnapshotDescription& base) {
  // The state of 16 vCPUs and the devices, and at worst a run for each block of the disk.
  constexpr uint64_t state_bytes = 2 * mib, bytes_per_run = 24;
  const uint64_t size = file_size(file);
  proto::SavedVm saved;
  if (size <= state_bytes + base.disk_bytes() / page_bytes * bytes_per_run) {
    std::string bytes(size, '\0');
    read_at(file, std::as_writable_bytes(std::span(bytes)), 0, "the saved state");
    if (!saved.ParseFromString(bytes)) saved.Clear();
  }
  bool valid = !saved.machine_state().empty() && saved.machine_state().size() <= state_bytes;
  uint64_t next_block = 0;
  for (const auto& run : saved.disk()) {
    valid = valid && run.blocks().first() >= next_block;
    next_block = uint64_t{run.blocks().first()} + run.blocks().count();
  }
  if (!valid || next_block > base.disk_bytes() / page_bytes) {
    fail(ErrorCode::guest_failed, "the VMM saved a malformed state");
  }
  return saved;
}

// Copies runs of pages in pieces, and looks at the disk's room as it goes.
class PieceCopier {
 public:
  PieceCopier(std::string folder, uint64_t keep_free_bytes)
      : folder_(std::move(folder)), keep_free_bytes_(keep_free_bytes) {}

  // Calls copy(done, buffer) for pieces that add up to `count` pages.
  template <typename Copy>
  void in_pieces(uint64_t count, Copy copy) {
    for (uint64_t done = 0; done < count; done += pages_per_copy) {
      const uint64_t pages = std::min(pages_per_copy, count - done);
      if (pages > pages_before_look_) require_room();
      pages_before_look_ -= pages;
      copy(done, std::span(buffer_).first(pages * page_bytes));
    }
  }

  uint64_t room_bytes() const { return disk_space(folder_).available_above(keep_free_bytes_); }

 private:
  void require_room() {
    if (room_bytes() == 0) throw host_disk_refusal(keep_free_bytes_);
    pages_before_look_ = pages_per_copy;
  }

  std::string folder_;
  uint64_t keep_free_bytes_;
  uint64_t pages_before_look_ = 0;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(pages_per_copy * page_bytes);
};

// Moves the uses of the working set's pages to the result, and leaves them untouched in `uses`.
std::vector<PageUse> take_working_set(std::vector<PageUse>& uses, const proto::WorkingSet& set) {
  std::vector<PageUse> taken(uses.size(), PageUse::untouched);
  for (const auto* runs : snapshot::parts_of(set)) {
    for (const proto::PageRun& run : *runs) {
      const size_t end = std::min(uses.size(), size_t{run.first()} + run.count());
      for (size_t page = run.first(); page < end; ++page) {
        if (uses[page] != PageUse::untouched) std::swap(uses[page], taken[page]);
      }
    }
  }
  return taken;
}

// Calls clear(page, zeros) for each page below `end` that the base stores.
template <typename Clear>
void clear_stored(const snapshot::Index& base, uint64_t end, Clear clear) {
  static constexpr std::array<std::byte, page_bytes> zeros{};
  for (const snapshot::Extent& extent : base.extents) {
    for (uint64_t page = extent.first; page < std::min<uint64_t>(extent.end(), end); ++page) clear(page, zeros);
  }
}

void write_memory(snapshot::SnapshotWriter& writer, const snapshot::Snapshot& base, const ProcessMemory& memory,
                  const std::vector<bool>& unused, PieceCopier& copier) {
  const proto::SnapshotDescription& description = base.description();
  // Any other page is still the base's, and reading it could fault it in.
  const auto is_anonymous = [](PageUse use) { return use == PageUse::written || use == PageUse::shared; };
  std::vector<PageUse> others = memory.page_uses(description.shape().memory_bytes());
  for (size_t page = 0; page < unused.size(); ++page) {
    if (unused[page]) others[page] = PageUse::untouched;
  }
  if (!unused.empty() && base.has_memory()) {
    clear_stored(base.index(snapshot::Space::memory), unused.size(),
                 [&](uint64_t page, std::span<const std::byte> zeros) {
                   if (unused[page]) writer.add_memory(page, zeros);
                 });
  }
  std::vector<PageUse> working_set = take_working_set(others, description.working_set());
  // Together and first, so that a cold start of the child reads them from few chunks.
  for (const auto* uses : {&working_set, &others}) {
    for_each_run(*uses, is_anonymous, [&](uint64_t first, uint64_t count) {
      copier.in_pieces(count, [&](uint64_t done, std::span<std::byte> pages) {
        memory.read(first + done, pages);
        writer.add_memory(first + done, pages);
      });
    });
  }
}

}  // namespace

SnapshotPtr write_changes(snapshot::Store& store, const SnapshotPtr& base, const SavedParts& parts,
                          snapshot::SnapshotWriter::Purpose purpose, const CaptureOptions& options) {
  const proto::SavedVm saved = read_saved_vm(parts.state_file, base->description());
  using Inherit = snapshot::SnapshotWriter::Inherit;
  snapshot::SnapshotWriter writer(store, base, options.disk_only ? Inherit::disk : Inherit::all);
  PieceCopier copier(store.folder().path(), options.keep_free_bytes);
  proto::SnapshotDescription description = base->description();
  description.set_created_unix_ns(unix_time_ns());
  description.set_sandbox_id(std::string(options.sandbox_id));
  if (options.disk_only) {
    description.clear_machine_state();
    description.clear_working_set();
  } else {
    description.set_machine_state(saved.machine_state());
    write_memory(writer, *base, parts.memory, parts.unused_pages, copier);
    // The child's kernel will give its next command other pages.
    description.mutable_working_set()->clear_command_reads();
    description.mutable_working_set()->clear_command_writes();
  }

  SecretScan scan(options.secrets);
  for (const auto& run : saved.disk()) {
    copier.in_pieces(run.blocks().count(), [&](uint64_t done, std::span<std::byte> blocks) {
      read_at(parts.disk_writes, blocks, (run.first_slot() + done) * page_bytes, "the sandbox's disk");
      scan.add(text_of(blocks));
      writer.add_disk(run.blocks().first() + done, blocks);
    });
  }
  const std::span<const std::byte> discarded = bytes_of(saved.discarded());
  clear_stored(base->index(snapshot::Space::disk), discarded.size() * 8,
               [&](uint64_t block, std::span<const std::byte> zeros) {
                 if ((std::to_integer<int>(discarded[block / 8]) >> block % 8 & 1) != 0) writer.add_disk(block, zeros);
               });
  // Other writers may have reserved the rest.
  return writer.finish(description, purpose, copier.room_bytes() / 2);
}

}  // namespace forkd::pool
