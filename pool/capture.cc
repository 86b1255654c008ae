#include "pool/capture.h"

#include <cstring>

#include "base/disk_space.h"
#include "base/file.h"
#include "pool/admission.h"
#include "pool/process_memory.h"
#include "pool/secret_scan.h"
#include "snapshot/format/description.h"
#include "snapshot/store/data_folder.h"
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

 private:
  void require_room() {
    if (disk_space(folder_).available_bytes < keep_free_bytes_) throw host_disk_refusal(keep_free_bytes_);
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

void write_memory(snapshot::SnapshotWriter& writer, const ProcessMemory& memory,
                  const proto::SnapshotDescription& description, PieceCopier& copier) {
  // Any other page is still the base's, and reading it could fault it in.
  const auto is_anonymous = [](PageUse use) { return use == PageUse::written || use == PageUse::shared; };
  std::vector<PageUse> others = memory.page_uses(description.shape().memory_bytes());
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

SnapshotPtr write_changes(snapshot::Store& store, const SnapshotPtr& base, const ProcessMemory& memory, int disk_writes,
                          const proto::SavedVm& saved, const CaptureOptions& options, bool carry_on) {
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
    write_memory(writer, memory, description, copier);
    // The child's kernel will give its next command other pages.
    description.mutable_working_set()->clear_command_reads();
    description.mutable_working_set()->clear_command_writes();
  }

  SecretScan scan(options.secrets);
  for (const auto& run : saved.disk()) {
    copier.in_pieces(run.blocks().count(), [&](uint64_t done, std::span<std::byte> blocks) {
      read_at(disk_writes, blocks, (run.first_slot() + done) * page_bytes, "the sandbox's disk");
      scan.add(text_of(blocks));
      writer.add_disk(run.blocks().first() + done, blocks);
    });
  }
  using Purpose = snapshot::SnapshotWriter::Purpose;
  if (!carry_on) return writer.finish(description, Purpose::pause);
  return writer.finish(description, options.sync ? Purpose::commit : Purpose::branch);
}

Task<Captured> save_and_write(Vm& vm, SnapshotPtr base, AfterCapture after, snapshot::Store& store, Workers& workers,
                              const CaptureOptions& options) {
  const bool carry_on = after == AfterCapture::carry_on;
  const Fd state_file = make_memory_file("saved-vm");
  const auto disk_writes = vm.disk_writes();
  proto::VmmRequest save;
  save.mutable_save()->set_carry_on(carry_on);
  proto::VmmRequest release;
  release.mutable_release_saved();

  Captured captured;
  try {
    const proto::VmmEvent answer = co_await vm.ask(save, state_file.get());
    captured.stall_us = answer.saved().stall_us();
    if (carry_on) thaw(vm);

    const pid_t source = carry_on ? static_cast<pid_t>(answer.saved().holder_pid()) : vm.pid();
    co_await workers.run([&] {
      const ProcessMemory memory(source, vm.pid(), vm.pidfd());
      const proto::SavedVm saved = read_saved_vm(state_file.get(), base->description());
      captured.snapshot = write_changes(store, base, memory, disk_writes->get(), saved, options, carry_on);
    });
  } catch (const std::exception&) {
    vm.tell(release);
    vm.throw_if_stopped();
    throw;
  }
  vm.tell(release);
  co_return captured;
}

}  // namespace

Task<Captured> capture(std::shared_ptr<Vm> vm, SnapshotPtr base, AfterCapture after, snapshot::Store& store,
                       Workers& workers, CaptureOptions options) {
  try {
    // Frozen processes cannot use a clone's old identity or entropy before it is renewed.
    const auto frozen = freeze(*vm, options.sync);
    co_await frozen.get(agent_answer_limit);
    if (options.settle) co_await sleep_for(settling_time);
    co_return co_await save_and_write(*vm, std::move(base), after, store, workers, options);
  } catch (const std::exception&) {
    abandon_capture(*vm);
    vm->throw_if_stopped();
    throw;
  }
}

Task<Captured> capture_as_it_is(std::shared_ptr<Vm> vm, SnapshotPtr base, snapshot::Store& store, Workers& workers,
                                uint64_t keep_free_bytes) {
  const CaptureOptions options{.keep_free_bytes = keep_free_bytes};
  co_return co_await save_and_write(*vm, std::move(base), AfterCapture::stay_paused, store, workers, options);
}

void abandon_capture(Vm& vm) {
  resume_vcpus(vm);
  if (!vm.stop_reason()) thaw(vm);
}

}  // namespace forkd::pool
