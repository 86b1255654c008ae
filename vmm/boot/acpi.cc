// Section numbers are those of ACPI 6.5.
#include "vmm/boot/acpi.h"

#include <algorithm>
#include <numeric>
#include <string_view>

#include "base/text.h"
#include "proto/guest_layout.h"

namespace forkd::vmm {
namespace {

constexpr std::string_view oem_id = "FORKD ";
constexpr size_t table_header_bytes = 36;

template <size_t width>
std::string little_endian(uint64_t value) {
  std::string bytes;
  for (size_t i = 0; i < width; ++i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}
constexpr auto u8 = little_endian<1>;
constexpr auto u16 = little_endian<2>;
constexpr auto u32 = little_endian<4>;
constexpr auto u64 = little_endian<8>;

char checksum_of(std::string_view bytes) {
  return static_cast<char>(-std::accumulate(bytes.begin(), bytes.end(), 0));
}

// 5.2.6
std::string table(std::string_view signature, uint8_t revision, std::string_view body) {
  constexpr size_t checksum_offset = 9;
  std::string bytes = cat(signature, u32(table_header_bytes + body.size()), u8(revision), u8(0), oem_id, "FORKDVMM",
                          u32(1), "FRKD", u32(1), body);
  bytes[checksum_offset] = checksum_of(bytes);
  return bytes;
}

// 20.2: the few terms of AML that describe fixed devices.
namespace aml {

// 20.2.4. The length counts itself. Its three-byte form holds any length that we need.
std::string sized(std::string_view opcode, std::string_view body) {
  constexpr size_t length_bytes = 3;
  constexpr uint8_t two_bytes_follow = 0x80;
  const size_t length = body.size() + length_bytes;
  return cat(opcode, u8(two_bytes_follow | (length & 0xf)), u16(length >> 4), body);
}
std::string integer(uint32_t value) {
  return "\x0c" + u32(value);
}
std::string text(std::string_view value) {
  return cat("\x0d", value, u8(0));
}
std::string name(std::string_view identifier, std::string_view value) {
  return cat("\x08", identifier, value);
}

// 6.4: resource descriptors.
std::string ports(uint16_t first, uint8_t count) {
  return cat("\x47\x01", u16(first), u16(first), u8(1), u8(count));
}
std::string memory(uint32_t start, uint32_t length) {
  constexpr uint8_t writable = 1;
  return cat("\x86", u16(9), u8(writable), u32(start), u32(length));
}
std::string edge_interrupt(uint32_t gsi, bool is_shared) {
  constexpr uint8_t consumer = 1, edge_triggered = 2, shared = 8;
  return cat("\x89", u16(6), u8(consumer | edge_triggered | (is_shared ? shared : 0)), u8(1), u32(gsi));
}

std::string device(std::string_view identifier, std::string_view hardware_id, uint32_t unique_id,
                   std::string_view resources) {
  const std::string ended = cat(resources, "\x79", u8(0));
  const std::string buffer = sized("\x11", integer(ended.size()) + ended);
  return sized("\x5b\x82", cat(identifier, name("_HID", text(hardware_id)), name("_UID", integer(unique_id)),
                               name("_CRS", buffer)));
}

}  // namespace aml

std::string dsdt(std::span<const DeviceTable::Device> virtio) {
  std::string devices = aml::device(
      "COM1", "PNP0501", 0,
      aml::ports(layout::serial_port, layout::serial_port_count) + aml::edge_interrupt(layout::serial_gsi, false));
  for (uint32_t index = 0; index < virtio.size(); ++index) {
    const DeviceTable::Device& device = virtio[index];
    const bool shares_line = std::ranges::count(virtio, device.gsi, &DeviceTable::Device::gsi) > 1;
    // A name has exactly four characters.
    static_assert(layout::virtio_slots <= 100);
    devices += aml::device(
        cat(index < 10 ? "VIO" : "VI", index), "LNRO0005", index,
        aml::memory(device.address, layout::virtio_slot_bytes) + aml::edge_interrupt(device.gsi, shares_line));
  }
  const std::string soft_off =
      aml::sized("\x12", cat(u8(2), aml::integer(layout::soft_off_sleep_type), aml::integer(0)));
  return table("DSDT", 2, aml::sized("\x10", "\\_SB_" + devices) + aml::name("_S5_", soft_off));
}

// 5.2.9
std::string fadt(uint64_t dsdt_address) {
  constexpr size_t fadt_bytes = 276;
  std::string body(fadt_bytes - table_header_bytes, '\0');
  const auto put = [&](size_t offset, const std::string& field) {
    body.replace(offset - table_header_bytes, field.size(), field);
  };
  // 5.2.3.2: one byte in the port space.
  const auto port_register = [](uint16_t port) { return cat(u8(1), u8(8), u8(0), u8(1), u64(port)); };

  constexpr uint16_t no_vga = 1 << 2, no_cmos_clock = 1 << 5;
  constexpr uint32_t no_power_button = 1 << 4, no_sleep_button = 1 << 5, can_reset = 1 << 10, reduced = 1 << 20;
  constexpr size_t boot_flags = 109, flags = 112, reset_register = 116, reset_value = 128, extended_dsdt = 140,
                   sleep_control = 244, sleep_status = 256;
  put(boot_flags, u16(no_vga | no_cmos_clock));
  put(flags, u32(no_power_button | no_sleep_button | can_reset | reduced));
  put(reset_register, port_register(layout::reset_port));
  put(reset_value, u8(1));
  put(extended_dsdt, u64(dsdt_address));
  put(sleep_control, port_register(layout::sleep_port));
  put(sleep_status, port_register(layout::sleep_port));
  return table("FACP", 6, body);
}

// 5.2.12
std::string madt(uint32_t vcpus) {
  constexpr uint8_t lapic_entry = 0, ioapic_entry = 1, enabled = 1;
  std::string body = u32(layout::lapic) + u32(0);
  for (uint32_t id = 0; id < vcpus; ++id) body += cat(u8(lapic_entry), u8(8), u8(id), u8(id), u32(enabled));
  body += cat(u8(ioapic_entry), u8(12), u8(0), u8(0), u32(layout::ioapic), u32(0));
  return table("APIC", 5, body);
}

// 5.2.5.3
constexpr size_t rsdp_bytes = 36;
std::string rsdp(uint64_t xsdt_address) {
  constexpr size_t first_checksum = 8, first_part_bytes = 20, second_checksum = 32;
  std::string bytes = cat("RSD PTR ", u8(0), oem_id, u8(2), u32(0), u32(rsdp_bytes), u64(xsdt_address), u32(0));
  bytes[first_checksum] = checksum_of(std::string_view(bytes).substr(0, first_part_bytes));
  bytes[second_checksum] = checksum_of(bytes);
  return bytes;
}

}  // namespace

std::string make_acpi_tables(uint32_t vcpus, const DeviceTable& devices) {
  std::string all(rsdp_bytes, '\0');
  const auto place = [&](const std::string& bytes) {
    constexpr size_t alignment = 16;
    all.resize((all.size() + alignment - 1) / alignment * alignment);
    const uint64_t address = layout::acpi_tables + all.size();
    all += bytes;
    return address;
  };
  const uint64_t fadt_address = place(fadt(place(dsdt(devices.devices()))));
  const uint64_t madt_address = place(madt(vcpus));
  const uint64_t xsdt_address = place(table("XSDT", 1, u64(fadt_address) + u64(madt_address)));
  return all.replace(0, rsdp_bytes, rsdp(xsdt_address));
}

}  // namespace forkd::vmm
