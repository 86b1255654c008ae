#pragma once

#include <cstdint>

#include "base/units.h"

// The guest's physical addresses, ports and interrupt lines. A snapshot's guest remembers them, so they never move.
namespace forkd::layout {

constexpr uint64_t boot_gdt = 0x500;
constexpr uint64_t boot_parameters = 0x7000;
constexpr uint64_t boot_stack_top = 0x9000;
constexpr uint64_t boot_page_tables = 0x9000;  // Six pages.
constexpr uint64_t command_line = 0x20000;
constexpr uint64_t conventional_memory_end = 0x9fc00;
constexpr uint64_t acpi_tables = 0xe0000;
constexpr uint64_t extended_memory = 1 * mib;

// Memory that does not fit below the hole continues above it.
constexpr uint64_t hole_start = 3 * gib;
constexpr uint64_t hole_end = 4 * gib;

// Each virtio device has one slot for its registers. The DeviceTable says which.
constexpr uint64_t virtio_base = 0xd0000000;
constexpr uint64_t virtio_slot_bytes = 0x1000;
constexpr uint64_t virtio_slots = 64;
constexpr uint64_t ioapic = 0xfec00000;
constexpr uint64_t lapic = 0xfee00000;
// Three pages that Intel hosts need to run a vCPU in real mode.
constexpr uint64_t real_mode_tss = 0xfffbd000;

constexpr uint16_t serial_port = 0x3f8;
constexpr uint16_t serial_port_count = 8;
constexpr uint16_t sleep_port = 0x600;
constexpr uint16_t reset_port = 0x601;
constexpr uint8_t soft_off_sleep_type = 5;

constexpr uint32_t serial_gsi = 4;
// The IOAPIC's lines for virtio devices. Those from 16 up do not reach the PIC too, which makes them a little cheaper.
constexpr uint32_t first_virtio_gsi = 5;
constexpr uint32_t first_gsi_above_pic = 16;
constexpr uint32_t last_virtio_gsi = 23;

}  // namespace forkd::layout
