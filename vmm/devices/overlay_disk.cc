#include "vmm/devices/overlay_disk.h"

#include <algorithm>

#include "base/units.h"

namespace forkd::vmm {

uint32_t OverlayDisk::slot_of(uint32_t block) const {
  const auto group = slots_.find(block / group_blocks);
  return group == slots_.end() ? no_slot : group->second[block % group_blocks];
}

void OverlayDisk::assign(uint32_t block, uint32_t slot) {
  const auto [group, is_new] = slots_.try_emplace(block / group_blocks);
  if (is_new) group->second.fill(no_slot);
  const uint32_t old = std::exchange(group->second[block % group_blocks], slot);
  if (old != no_slot) retired_slots_.push_back(old);
}

uint32_t OverlayDisk::run_length(uint32_t first_block, uint32_t limit) const {
  const uint32_t first_slot = slot_of(first_block);
  uint32_t count = 1;
  for (; count < limit; ++count) {
    const uint32_t slot = slot_of(first_block + count);
    if (slot != (first_slot == no_slot ? no_slot : first_slot + count) || is_held(slot) != is_held(first_slot)) break;
  }
  return count;
}

void OverlayDisk::read(uint32_t first_block, std::span<std::byte> blocks) {
  while (!blocks.empty()) {
    const uint32_t count = run_length(first_block, blocks.size() / page_bytes);
    const auto run = blocks.first(count * page_bytes);
    if (const uint32_t slot = slot_of(first_block); slot == no_slot) {
      base_(first_block, run);
    } else {
      read_at(file_.get(), run, slot * page_bytes, "the sandbox's disk");
    }
    first_block += count;
    blocks = blocks.subspan(run.size());
  }
}

void OverlayDisk::write(uint32_t first_block, std::span<const std::byte> blocks) {
  while (!blocks.empty()) {
    uint32_t count = run_length(first_block, blocks.size() / page_bytes);
    uint32_t slot = slot_of(first_block);
    const bool moves = slot == no_slot || is_held(slot);
    const bool reuses = moves && !spare_slots_.empty();
    if (reuses) count = 1;
    if (moves) slot = reuses ? spare_slots_.back() : slot_count_;

    write_at(file_.get(), blocks.first(count * page_bytes), slot * page_bytes, "the sandbox's disk");
    if (reuses) spare_slots_.pop_back();
    if (moves && !reuses) slot_count_ += count;
    for (uint32_t i = 0; moves && i < count; ++i) assign(first_block + i, slot + i);
    first_block += count;
    blocks = blocks.subspan(count * page_bytes);
  }
}

void OverlayDisk::hold(proto::SavedVm& saved) {
  held_.assign(slot_count_, true);
  for (const uint32_t slot : spare_slots_) held_[slot] = false;
  proto::WrittenRun* run = nullptr;
  for (const auto& [group, slots] : slots_) {
    for (uint32_t i = 0; i < group_blocks; ++i) {
      if (slots[i] == no_slot) continue;
      const uint32_t block = group * group_blocks + i;
      const uint32_t count = run == nullptr ? 0 : run->blocks().count();
      if (run != nullptr && run->blocks().first() + count == block && run->first_slot() + count == slots[i]) {
        run->mutable_blocks()->set_count(count + 1);
      } else {
        run = saved.add_disk();
        run->mutable_blocks()->set_first(block);
        run->mutable_blocks()->set_count(1);
        run->set_first_slot(slots[i]);
      }
    }
  }
}

void OverlayDisk::release() {
  held_.clear();
  // Falling, so that write() takes them from the back in rising order and runs of blocks stay together.
  std::ranges::sort(retired_slots_, std::greater{});
  spare_slots_.insert(spare_slots_.end(), retired_slots_.begin(), retired_slots_.end());
  retired_slots_.clear();
}

}  // namespace forkd::vmm
