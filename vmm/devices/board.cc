#include "vmm/devices/board.h"

#include <algorithm>

#include "vmm/layout.h"

namespace forkd::vmm {
namespace {

// What a read gives where there is no device.
constexpr std::byte floating_bus{0xff};

VirtioMmio::Wiring slot_wiring(const Board::Wiring& board, uint32_t slot) {
  return {board.memory, [interrupt = board.interrupt, slot] { interrupt(layout::virtio_first_gsi + slot); }};
}

// ACPI 6.5, section 4.8.3.7.
bool asks_for_soft_off(std::byte sleep_control) {
  constexpr uint8_t sleep_enable = 1 << 5;
  return static_cast<uint8_t>(sleep_control) == (sleep_enable | layout::soft_off_sleep_type << 2);
}

}  // namespace

Board::Board(const Wiring& wiring)
    : wake_disk_thread_(wiring.wake_disk_thread),
      serial_([interrupt = wiring.interrupt] { interrupt(layout::serial_gsi); }),
      vsock_(slot_wiring(wiring, layout::vsock_slot), wiring.agent_socket),
      block_(slot_wiring(wiring, layout::block_slot), Block::Flushes::no, wiring.wake_disk_thread),
      rng_(slot_wiring(wiring, layout::rng_slot)),
      balloon_(slot_wiring(wiring, layout::balloon_slot)) {
  for (uint32_t slot = layout::first_spare_slot; slot < layout::virtio_slots; ++slot) {
    spares_.emplace_back(slot_wiring(wiring, slot), wiring.wake_disk_thread);
  }
}

void Board::attach_disk(OverlayDisk disk, uint64_t bytes) {
  disks_.lock()->root.emplace(std::move(disk));
  block_.lock()->set_size(bytes);
}

void Board::attach_volume(size_t index, VolumeDisk volume, uint64_t bytes) {
  const auto spare = spares_.at(index).lock();
  if (spare->volume) return;
  spare->volume.emplace(std::move(volume));
  spare->block.insert(bytes);
}

void Board::port(Access access, uint16_t number, std::span<std::byte> data) {
  const auto serial_offset = static_cast<uint16_t>(number - layout::serial_port);
  const bool is_serial = serial_offset < layout::serial_port_count;
  if (access == Access::read) {
    std::ranges::fill(data, floating_bus);
    if (is_serial) data.front() = std::byte{serial_.lock()->read(serial_offset)};
  } else if (is_serial) {
    serial_.lock()->write(serial_offset, static_cast<uint8_t>(data.front()));
  } else if (number == layout::reset_port) {
    reset();
  } else if (number == layout::sleep_port && asks_for_soft_off(data.front())) {
    fail(ErrorCode::guest_failed, "the guest powered off");
  }
}

void Board::mmio(Access access, uint64_t address, std::span<std::byte> data) {
  if (access == Access::read) std::ranges::fill(data, floating_bus);
  const uint64_t offset = address - layout::virtio_base;
  with_virtio(offset / layout::virtio_slot_bytes,
              [&](VirtioMmio& device) { device.access(access, offset % layout::virtio_slot_bytes, data); });
}

void Board::reset() {
  // Linux is told to reset on a panic, and says why on the console first.
  const std::string log = console();
  const size_t panic = log.rfind("Kernel panic");
  if (panic == std::string::npos) fail(ErrorCode::guest_failed, "the guest reset itself");
  constexpr size_t longest_quote = 200;
  const std::string line = log.substr(panic, std::min(log.find_first_of("\r\n", panic) - panic, longest_quote));
  fail(ErrorCode::guest_failed, "the guest panicked: ", printable(line));
}

void Board::with_virtio(uint64_t slot, const std::function<void(VirtioMmio&)>& use) {
  switch (slot) {
    case layout::vsock_slot:
      return use(*vsock_.lock());
    case layout::block_slot:
      return use(*block_.lock());
    case layout::rng_slot:
      return use(*rng_.lock());
    case layout::balloon_slot:
      return use(*balloon_.lock());
    default:
      if (slot < layout::virtio_slots) use(spares_[slot - layout::first_spare_slot].lock()->block);
  }
}

bool Board::serve_disk() {
  const auto disks = disks_.lock();
  if (disks->paused) disks->work_left = true;
  return !disks->paused && serve_all(*disks);
}

void Board::pause_disks() {
  const auto disks = disks_.lock();
  disks->work_left = serve_all(*disks);
  disks->paused = true;
}

void Board::resume_disks() {
  const auto disks = disks_.lock();
  disks->paused = false;
  if (std::exchange(disks->work_left, false)) wake_disk_thread_();
}

bool Board::serve_all(Disks& disks) {
  using Among = Block::Among;
  std::chrono::steady_clock::time_point next_retry;
  for (bool busy = true; busy;) {
    // In this loop, since a guest that keeps one disk busy would otherwise leave another waiting for ever.
    if (const auto now = std::chrono::steady_clock::now(); now >= next_retry) {
      next_retry = now + disk_retry_interval;
      while (serve_root(disks, Among::waiting_requests) == Outcome::served) {
      }
      for (Locked<Spare>& spare : spares_) {
        while (serve_spare(spare, Among::waiting_requests) == Outcome::served) {
        }
      }
    }
    busy = serve_root(disks, Among::new_requests) != Outcome::no_request;
    for (Locked<Spare>& spare : spares_) busy |= serve_spare(spare, Among::new_requests) != Outcome::no_request;
  }
  return any_request_waits();
}

Board::Outcome Board::serve_root(Disks& disks, Block::Among among) {
  if (!disks.root) return Outcome::no_request;
  OverlayDisk& disk = *disks.root;
  if (disk_released_.exchange(false)) disk.release();
  auto request = block_.lock()->take(among);
  if (!request) return Outcome::no_request;
  disk.allow_growth(!growth_held_);
  const auto written = Block::serve(*request, disk);
  block_.lock()->finish(*request, written);
  return written ? Outcome::served : Outcome::waits;
}

Board::Outcome Board::serve_spare(Locked<Spare>& spare, Block::Among among) {
  std::optional<Block::Request> request;
  Disk* disk = &no_volume_;
  {
    const auto held = spare.lock();
    std::optional<VolumeDisk>& volume = held->volume;
    // A restored guest's requests stay in its queue until the daemon knows that it is to live, and attaches the volume.
    if (!volume && held->block.size() != 0) return Outcome::no_request;
    if (volume) {
      volume->allow_growth(!growth_held_);
      disk = &*volume;
    }
    request = held->block.take(among);
  }
  if (!request) return Outcome::no_request;
  const auto written = Block::serve(*request, *disk);
  spare.lock()->block.finish(*request, written);
  return written ? Outcome::served : Outcome::waits;
}

bool Board::any_request_waits() {
  return block_.lock()->has_waiting() ||
         std::ranges::any_of(spares_, [](Locked<Spare>& spare) { return spare.lock()->block.has_waiting(); });
}

void Board::save(proto::MachineState& state) {
  *state.mutable_serial() = serial_.lock()->save();
  for (uint64_t slot = 0; slot < layout::virtio_slots; ++slot) {
    with_virtio(slot, [&](VirtioMmio& device) { *state.add_virtio() = device.save(); });
  }
  int slot = layout::first_spare_slot;
  for (Locked<Spare>& spare : spares_) state.mutable_virtio(slot++)->set_volume_bytes(spare.lock()->block.size());
}

void Board::restore(const proto::MachineState& state) {
  if (state.virtio_size() > layout::virtio_slots) {
    fail(ErrorCode::unsupported, "the snapshot has devices that this version lacks; upgrade forkd");
  }
  serial_.lock()->restore(state.serial());
  uint64_t slot = 0;
  for (const auto& saved : state.virtio()) with_virtio(slot++, [&](VirtioMmio& device) { device.restore(saved); });
  for (int spare = layout::first_spare_slot; spare < state.virtio_size(); ++spare) {
    spares_[spare - layout::first_spare_slot].lock()->block.set_size(state.virtio(spare).volume_bytes());
  }
  disks_.lock()->work_left = any_request_waits();
}

void Board::hold_disk(proto::SavedVm& saved) {
  const auto disks = disks_.lock();
  for (Locked<Spare>& spare : spares_) {
    // A restored VMM would not know which blocks the host has yet to take.
    const auto held = spare.lock();
    if (std::optional<VolumeDisk>& volume = held->volume) volume->flush();
  }
  std::optional<OverlayDisk>& disk = disks->root;
  if (!disk) return;
  if (disk_released_.exchange(false)) disk->release();
  disk->hold(saved);
}

void Board::release_disk() {
  disk_released_ = true;
  wake_disk_thread_();
}

void Board::hold_disk_growth(bool held) {
  growth_held_ = held;
  wake_disk_thread_();
}

}  // namespace forkd::vmm
