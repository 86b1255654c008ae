#include "pool/capture.h"

#include <cstring>

#include "base/file.h"
#include "pool/process_memory.h"
#include "pool/secret_scan.h"
#include "pool/unused_pages.h"
#include "snapshot/format/description.h"
#include "snapshot/store/snapshot_writer.h"

namespace forkd::pool {
namespace {

constexpr uint64_t pages_per_copy = 256;
// Linux frees what the last command left within some RCU grace periods, and then stops its timer tick.
constexpr auto settling_time = std::chrono::milliseconds(100);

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
  uint64_t next_discarded = 0;
  for (const auto& run : saved.discarded()) {
    valid = valid && run.first() >= next_discarded;
    next_discarded = uint64_t{run.first()} + run.count();
  }
  if (!valid || std::max(next_block, next_discarded) > base.disk_bytes() / page_bytes) {
    fail(ErrorCode::guest_failed, "the VMM saved a malformed state");
  }
  return saved;
}

// Calls copy(done, buffer) for pieces that add up to `count` pages.
template <typename Copy>
void in_pieces(std::span<std::byte> buffer, uint64_t count, Copy copy) {
  for (uint64_t done = 0; done < count; done += pages_per_copy) {
    copy(done, buffer.first(std::min(pages_per_copy, count - done) * page_bytes));
  }
}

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

// Calls clear(page, zeros) for each page of the range that the base stores.
template <typename Clear>
void clear_stored(const snapshot::Index& base, uint64_t first, uint64_t count, Clear clear) {
  static constexpr std::array<std::byte, page_bytes> zeros{};
  for (const snapshot::Extent& extent : snapshot::extents_from(base.extents, first)) {
    if (extent.first >= first + count) break;
    const uint64_t end = std::min<uint64_t>(extent.end(), first + count);
    for (uint64_t page = std::max<uint64_t>(extent.first, first); page < end; ++page) clear(page, zeros);
  }
}

void write_memory(snapshot::SnapshotWriter& writer, const snapshot::Snapshot& base, const ProcessMemory& memory,
                  const std::vector<bool>& unused) {
  const proto::SnapshotDescription& description = base.description();
  std::vector<std::byte> buffer(pages_per_copy * page_bytes);
  // Any other page is still the base's, and reading it could fault it in.
  const auto is_anonymous = [](PageUse use) { return use == PageUse::written || use == PageUse::shared; };
  std::vector<PageUse> others = memory.page_uses(description.shape().memory_bytes());
  for (size_t page = 0; page < unused.size(); ++page) {
    if (unused[page]) others[page] = PageUse::untouched;
  }
  if (!unused.empty() && base.has_memory()) {
    clear_stored(base.index(snapshot::Space::memory), 0, unused.size(),
                 [&](uint64_t page, std::span<const std::byte> zeros) {
                   if (unused[page]) writer.add_memory(page, zeros);
                 });
  }
  std::vector<PageUse> working_set = take_working_set(others, description.working_set());
  // Together and first, so that a cold start of the child reads them from few chunks.
  for (const auto* uses : {&working_set, &others}) {
    for_each_run(*uses, is_anonymous, [&](uint64_t first, uint64_t count) {
      in_pieces(buffer, count, [&](uint64_t done, std::span<std::byte> pages) {
        memory.read(first + done, pages);
        writer.add_memory(first + done, pages);
      });
    });
  }
}

SnapshotPtr write_changes(snapshot::Store& store, const SnapshotPtr& base, const ProcessMemory& memory, int disk_writes,
                          const proto::SavedVm& saved, const std::vector<bool>& unused, const CaptureOptions& options) {
  using Inherit = snapshot::SnapshotWriter::Inherit;
  snapshot::SnapshotWriter writer(store, base, options.disk_only ? Inherit::disk : Inherit::all);
  proto::SnapshotDescription description = base->description();
  description.set_created_unix_ns(unix_time_ns());
  description.set_sandbox_id(std::string(options.sandbox_id));
  if (options.disk_only) {
    description.clear_machine_state();
    description.clear_working_set();
  } else {
    description.set_machine_state(saved.machine_state());
    write_memory(writer, *base, memory, unused);
    // The child's kernel will give its next command other pages.
    description.mutable_working_set()->clear_command_reads();
    description.mutable_working_set()->clear_command_writes();
  }

  std::vector<std::byte> buffer(pages_per_copy * page_bytes);
  SecretScan scan(options.secrets);
  for (const auto& run : saved.disk()) {
    in_pieces(buffer, run.blocks().count(), [&](uint64_t done, std::span<std::byte> blocks) {
      read_at(disk_writes, blocks, (run.first_slot() + done) * page_bytes, "the sandbox's disk");
      scan.add(text_of(blocks));
      writer.add_disk(run.blocks().first() + done, blocks);
    });
  }
  for (const auto& run : saved.discarded()) {
    clear_stored(base->index(snapshot::Space::disk), run.first(), run.count(),
                 [&](uint64_t block, std::span<const std::byte> zeros) { writer.add_disk(block, zeros); });
  }
  return writer.finish(description);
}

}  // namespace

Task<Captured> capture(std::shared_ptr<Vm> vm, SnapshotPtr base, AfterCapture after, snapshot::Store& store,
                       Workers& workers, CaptureOptions options) {
  const bool carry_on = after == AfterCapture::carry_on;
  const Fd state_file = make_memory_file("saved-vm");
  const auto disk_writes = vm->disk_writes();
  proto::VmmRequest save;
  save.mutable_save()->set_carry_on(carry_on);
  proto::VmmRequest release;
  release.mutable_release_saved();

  Captured captured;
  try {
    // Frozen processes cannot use a clone's old identity or entropy before it is renewed.
    const auto frozen = freeze(*vm, options.sync, options.scrub);
    const proto::GuestMessage frozen_answer = co_await frozen.get(agent_answer_limit);
    const uint64_t memory_bytes = base->description().shape().memory_bytes();
    std::vector<bool> unused;
    proto::VmmEvent earlier;
    if (frozen_answer.has_scrubbed() && !options.disk_only) {
      const Fd unneeded_state = make_memory_file("saved-vm");
      earlier = co_await vm->ask(save, unneeded_state.get());
      unused = co_await list_unused_pages(*vm, memory_bytes);
    }
    if (options.settle) co_await sleep_for(settling_time);
    const proto::VmmEvent answer = co_await vm->ask(save, state_file.get());
    captured.stall_us = earlier.saved().stall_us() + answer.saved().stall_us();
    if (carry_on) thaw(*vm);

    const pid_t source = carry_on ? static_cast<pid_t>(answer.saved().holder_pid()) : vm->pid();
    co_await workers.run([&] {
      const ProcessMemory memory(source, vm->pid(), vm->pidfd());
      const proto::SavedVm saved = read_saved_vm(state_file.get(), base->description());
      if (!unused.empty()) {
        const ProcessMemory before(static_cast<pid_t>(earlier.saved().holder_pid()), vm->pid(), vm->pidfd());
        keep_written_pages(unused, before, memory);
      }
      captured.snapshot = write_changes(store, base, memory, disk_writes->get(), saved, unused, options);
    });
  } catch (const std::exception&) {
    vm->tell(release);
    abandon_capture(*vm);
    vm->throw_if_stopped();
    throw;
  }
  vm->tell(release);
  co_return captured;
}

void abandon_capture(Vm& vm) {
  resume_vcpus(vm);
  if (!vm.stop_reason()) thaw(vm);
}

}  // namespace forkd::pool
