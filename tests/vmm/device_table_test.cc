#include "vmm/devices/device_table.h"

#include <linux/virtio_config.h>
#include <linux/virtio_ids.h>
#include <linux/virtio_mmio.h>

#include <catch2/catch.hpp>
#include <set>

#include "base/file.h"
#include "tests/vmm/fake_guest.h"
#include "vmm/boot/acpi.h"
#include "vmm/struct_bytes.h"

namespace forkd::test {
namespace {

using proto::VirtioDevice;
using vmm::DeviceTable;

uint32_t slot_register(FakeGuest& guest, uint64_t slot, uint64_t offset) {
  uint32_t value = 0;
  guest.board.mmio(vmm::Access::read, layout::virtio_base + slot * layout::virtio_slot_bytes + offset,
                   std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

DeviceTable full_table() {
  std::vector kinds{VirtioDevice::VSOCK, VirtioDevice::ROOT_DISK};
  kinds.resize(layout::virtio_slots, VirtioDevice::SPARE_DISK);
  return DeviceTable(kinds);
}

TEST_CASE("a Linux guest's state without a table of devices gets the first release's board") {
  // Written by a VMM that knew no table. It holds only the serial port and the virtio devices.
  proto::MachineState state;
  REQUIRE(state.ParseFromString(read_file(FORKD_VMM_FIXTURES "/without-table.state")));
  REQUIRE(state.devices().empty());
  CHECK(DeviceTable(state).is_table_of(state));

  FakeGuest guest;
  guest.board.restore(state);
  const std::vector<uint32_t> ids{VIRTIO_ID_VSOCK, VIRTIO_ID_BLOCK, VIRTIO_ID_RNG,   VIRTIO_ID_BALLOON,
                                  VIRTIO_ID_BLOCK, VIRTIO_ID_BLOCK, VIRTIO_ID_BLOCK, VIRTIO_ID_BLOCK};
  proto::MachineState saved = guest.save();
  for (int slot = 0; slot < std::ssize(ids); ++slot) {
    CHECK(slot_register(guest, slot, VIRTIO_MMIO_DEVICE_ID) == ids[slot]);
    CHECK((slot_register(guest, slot, VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_DRIVER_OK) != 0);
    CHECK(saved.devices().at(slot).gsi() == 16U + slot);
  }
  saved.clear_devices();
  CHECK(saved.SerializeAsString() == state.SerializeAsString());
}

TEST_CASE("a restored board has the devices, addresses and interrupt lines of its saved table") {
  FakeGuest parent;
  proto::MachineState state = parent.save();
  constexpr uint32_t far_slot = layout::virtio_slots - 1, low_gsi = 5;
  state.mutable_devices(rng_slot)->set_address(layout::virtio_base + far_slot * layout::virtio_slot_bytes);
  state.mutable_devices(rng_slot)->set_gsi(low_gsi);
  // The balloon goes, and so do all spare disks but one.
  state.mutable_devices()->DeleteSubrange(balloon_slot, 4);
  state.mutable_virtio()->DeleteSubrange(balloon_slot, 4);

  FakeGuest guest(parent, state);
  CHECK(guest.save().SerializeAsString() == state.SerializeAsString());
  for (const uint32_t empty : {rng_slot, balloon_slot, first_spare_slot}) {
    CHECK(slot_register(guest, empty, VIRTIO_MMIO_MAGIC_VALUE) == UINT32_MAX);
  }
  FakeDriver entropy(guest, far_slot, 1);
  entropy.submit(0, {{guest.place(""), 8, Descriptor::writable}});
  const FakeDriver spare(guest, first_spare_slot + 3, 1);
  guest.board.attach_volume(0, {}, mib);
  CHECK(guest.interrupts == std::vector<uint32_t>{low_gsi, 23});
  CHECK_THAT(failure_of(ErrorCode::unsupported, [&] { guest.board.attach_volume(1, {}, mib); }),
             Catch::Contains("room for only 1"));
}

TEST_CASE("a saved table that no board can have is refused") {
  FakeGuest parent;
  const auto failure_after = [&](const std::function<void(proto::MachineState&)>& change,
                                 ErrorCode code = ErrorCode::damaged) {
    proto::MachineState state = parent.save();
    change(state);
    return failure_of(code, [&] { const FakeGuest clone(parent, state); });
  };
  using Catch::Contains;
  constexpr uint64_t base = layout::virtio_base, slot_bytes = layout::virtio_slot_bytes;
  for (const uint64_t address : {uint64_t{0}, base - slot_bytes, base + 9 * slot_bytes + 4,
                                 base + layout::virtio_slots * slot_bytes, base + 9 * slot_bytes + 4 * gib}) {
    CHECK_THAT(failure_after([&](auto& state) { state.mutable_devices(1)->set_address(address); }),
               Contains("no slot's"));
  }
  CHECK_THAT(failure_after([&](auto& state) { state.mutable_devices(1)->set_address(base); }), Contains("one address"));
  for (const uint32_t gsi : {0U, layout::serial_gsi, 24U, UINT32_MAX}) {
    CHECK_THAT(failure_after([&](auto& state) { state.mutable_devices(1)->set_gsi(gsi); }), Contains("interrupt line"));
  }
  const auto failure_with_kind = [&](int slot, int kind, ErrorCode code = ErrorCode::damaged) {
    return failure_after(
        [&](auto& state) { state.mutable_devices(slot)->set_kind(static_cast<DeviceTable::Kind>(kind)); }, code);
  };
  CHECK_THAT(failure_with_kind(rng_slot, VirtioDevice::UNSPECIFIED), Contains("no kind"));
  CHECK_THAT(failure_with_kind(rng_slot, VirtioDevice::ROOT_DISK), Contains("twice"));
  CHECK_THAT(failure_with_kind(vsock_slot, VirtioDevice::SPARE_DISK), Contains("lacks"));
  CHECK_THAT(failure_with_kind(block_slot, VirtioDevice::SPARE_DISK), Contains("lacks"));
  CHECK_THAT(failure_with_kind(rng_slot, 1000, ErrorCode::unsupported), Contains("upgrade forkd"));
  CHECK_THAT(failure_after([](auto& state) { state.add_virtio(); }), Contains("9 devices"));
  CHECK_THAT(failure_after([](auto& state) {
               state.clear_devices();
               state.mutable_virtio()->RemoveLast();
             }),
             Contains("7 devices"));
}

TEST_CASE("a table uses every interrupt line before it shares one, and ACPI describes each of its devices") {
  const DeviceTable table = full_table();
  constexpr size_t lines = 19;
  std::multiset<uint32_t> used;
  for (const DeviceTable::Device& device : table.devices()) {
    CHECK(used.contains(device.gsi) == (used.size() >= lines));
    used.insert(device.gsi);
  }
  CHECK(used.count(table.devices().front().gsi) == 1);

  const std::string acpi = vmm::make_acpi_tables(1, table);
  CHECK(layout::acpi_tables + acpi.size() <= layout::extended_memory);
  for (const DeviceTable::Device& device : table.devices()) {
    // The end of its memory descriptor, and its interrupt descriptor.
    const std::array<uint32_t, 2> registers{static_cast<uint32_t>(device.address), layout::virtio_slot_bytes};
    const std::array<uint8_t, 5> interrupt{0x89, 6, 0, static_cast<uint8_t>(used.count(device.gsi) > 1 ? 11 : 3), 1};
    CHECK(acpi.find(vmm::struct_bytes(registers) + vmm::struct_bytes(interrupt) + vmm::struct_bytes(device.gsi)) !=
          std::string::npos);
  }
}

}  // namespace
}  // namespace forkd::test
