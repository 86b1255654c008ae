#include "vmm/devices/device_table.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "proto/guest_layout.h"
#include "proto/wire_limits.h"

namespace forkd::vmm {
namespace {

using Row = proto::VirtioDevice;

// Stored snapshots depend on these numbers, whatever becomes of the board for new guests.
constexpr std::array<DeviceTable::Device, 8> first_release_devices{{
    {Row::VSOCK, 0xd0000000, 16},
    {Row::ROOT_DISK, 0xd0001000, 17},
    {Row::ENTROPY, 0xd0002000, 18},
    {Row::BALLOON, 0xd0003000, 19},
    {Row::SPARE_DISK, 0xd0004000, 20},
    {Row::SPARE_DISK, 0xd0005000, 21},
    {Row::SPARE_DISK, 0xd0006000, 22},
    {Row::SPARE_DISK, 0xd0007000, 23},
}};

// The first devices get the lines above the PIC, and keep them to themselves. The others take turns with the lower
// lines. Sharing works because a driver asks each device on a line whether it has interrupted, at the cost of an exit.
uint32_t gsi_for(size_t position) {
  constexpr uint32_t high_lines = layout::last_virtio_gsi + 1 - layout::first_gsi_above_pic;
  constexpr uint32_t low_lines = layout::first_gsi_above_pic - layout::first_virtio_gsi;
  if (position < high_lines) return layout::first_gsi_above_pic + position;
  return layout::first_virtio_gsi + (position - high_lines) % low_lines;
}

void require_of_table(bool holds, std::string_view fault) {
  if (!holds) fail(ErrorCode::damaged, "the table of devices ", fault);
}

}  // namespace

DeviceTable::DeviceTable(std::span<const Kind> kinds) {
  for (const Kind kind : kinds) {
    add({kind, layout::virtio_base + devices_.size() * layout::virtio_slot_bytes, gsi_for(devices_.size())});
  }
}

DeviceTable DeviceTable::for_new_guests() {
  std::vector kinds{Row::VSOCK, Row::ROOT_DISK, Row::ENTROPY, Row::BALLOON};
  // virtio-mmio has no hot-plug, so spare disks of size zero wait for volumes.
  kinds.insert(kinds.end(), max_volumes_per_sandbox, Row::SPARE_DISK);
  return DeviceTable(kinds);
}

DeviceTable::DeviceTable(const proto::MachineState& state) {
  for (const Row& row : state.devices()) {
    if (!Row::Kind_IsValid(row.kind())) {
      fail(ErrorCode::unsupported, "the snapshot has devices that this version lacks; upgrade forkd");
    }
    add({row.kind(), row.address(), row.gsi()});
  }
  if (state.devices().empty()) {
    for (const Device& device : first_release_devices) add(device);
  }
  require_of_table(find(Row::VSOCK, 0) != nullptr && find(Row::ROOT_DISK, 0) != nullptr,
                   "lacks the vsock or the root disk");
}

// Since no two devices have the same slot, this also bounds their number.
void DeviceTable::add(Device device) {
  device.unit = count(device.kind);
  require_of_table(device.kind != Row::UNSPECIFIED, "has a device of no kind");
  require_of_table(device.unit == 0 || device.kind == Row::SPARE_DISK, "has a device twice");
  const uint64_t offset = device.address - layout::virtio_base;
  require_of_table(offset % layout::virtio_slot_bytes == 0 && offset / layout::virtio_slot_bytes < layout::virtio_slots,
                   "has an address that is no slot's");
  require_of_table(at_address(device.address) == nullptr, "has two devices at one address");
  require_of_table(device.gsi >= layout::first_virtio_gsi && device.gsi <= layout::last_virtio_gsi,
                   "has an interrupt line that is not for devices");
  devices_.push_back(device);
}

void DeviceTable::save(proto::MachineState& state) const {
  for (const Device& device : devices_) {
    Row& row = *state.add_devices();
    row.set_kind(device.kind);
    row.set_address(device.address);
    row.set_gsi(device.gsi);
  }
}

bool DeviceTable::is_table_of(const proto::MachineState& state) const {
  if (state.devices().empty()) {
    return std::ranges::equal(devices_, first_release_devices, [](const Device& one, const Device& other) {
      return one.kind == other.kind && one.address == other.address && one.gsi == other.gsi;
    });
  }
  return std::ranges::equal(devices_, state.devices(), [](const Device& device, const Row& row) {
    return device.kind == row.kind() && device.address == row.address() && device.gsi == row.gsi();
  });
}

size_t DeviceTable::count(Kind kind) const {
  return std::ranges::count(devices_, kind, &Device::kind);
}

const DeviceTable::Device* DeviceTable::find(Kind kind, uint32_t unit) const {
  const auto found =
      std::ranges::find_if(devices_, [&](const Device& each) { return each.kind == kind && each.unit == unit; });
  return found == devices_.end() ? nullptr : &*found;
}

const DeviceTable::Device* DeviceTable::at_address(uint64_t address) const {
  const auto found = std::ranges::find(devices_, address - address % layout::virtio_slot_bytes, &Device::address);
  return found == devices_.end() ? nullptr : &*found;
}

}  // namespace forkd::vmm
