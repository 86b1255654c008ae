#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "proto/machine.pb.h"

namespace forkd::vmm {

// Which virtio devices a board has, and where. The bus, the ACPI tables and the saved state all follow it.
class DeviceTable {
 public:
  using Kind = proto::VirtioDevice::Kind;

  struct Device {
    Kind kind;
    uint64_t address;
    uint32_t gsi;
    uint32_t unit = 0;  // How many devices of its kind come before it.
  };

  // Gives each device the next slot and the best free interrupt line. Once all lines are taken, devices share them.
  explicit DeviceTable(std::span<const Kind> kinds);
  // The devices that a guest is booted with.
  static DeviceTable for_new_guests();
  // Throws ErrorCode::damaged for a table that no board can have, and ErrorCode::unsupported for an unknown kind.
  explicit DeviceTable(const proto::MachineState& state);

  void save(proto::MachineState& state) const;
  bool is_table_of(const proto::MachineState& state) const;

  std::span<const Device> devices() const { return devices_; }
  size_t count(Kind kind) const;
  // These return null if there is no such device.
  const Device* find(Kind kind, uint32_t unit) const;
  const Device* at_address(uint64_t address) const;

 private:
  void add(Device device);

  std::vector<Device> devices_;
};

}  // namespace forkd::vmm
