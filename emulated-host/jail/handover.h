#pragma once

#include <cstdint>

// What the emulator and forkd-qemu-jail agree on.
namespace forkd::emulated {

// The descriptors that QEMU starts with, after the standard three. The jail makes the last.
enum QemuDescriptor : uint8_t {
  qemu_kernel = 3,
  qemu_initramfs,
  qemu_plugin,
  qemu_relay,
  qemu_files,
  qemu_lock,
  qemu_monitor,
};

// On the console, once a second while the machine waits to write to its disk.
constexpr const char* write_failed_line = "forkd-qemu-jail: a write failed";

}  // namespace forkd::emulated
