#include "vmm/boot/long_mode.h"

#include <asm/processor-flags.h>

#include <array>

#include "proto/guest_layout.h"

namespace forkd::vmm {
namespace {

// The boot protocol wants flat code at selector 0x10 and flat data at 0x18.
constexpr std::array<uint64_t, 4> gdt{0, 0, 0x00af9b000000ffff, 0x00cf93000000ffff};

void write_identity_map(const GuestMemory& memory) {
  constexpr uint64_t present_writable = 3, large = 1 << 7, mapped_gib = 4, large_page_bytes = 2 * mib;
  constexpr uint64_t top = layout::boot_page_tables, middle = top + page_bytes, leaves = middle + page_bytes;
  const auto set_entry = [&](uint64_t table, uint64_t index, uint64_t value) {
    memory.write(GuestAddress{table + index * sizeof value}, value | present_writable);
  };
  set_entry(top, 0, middle);
  for (uint64_t i = 0; i < mapped_gib; ++i) set_entry(middle, i, leaves + i * page_bytes);
  for (uint64_t i = 0; i < mapped_gib * gib / large_page_bytes; ++i) set_entry(leaves, i, i * large_page_bytes | large);
}

}  // namespace

void enter_long_mode(const GuestMemory& memory, Vcpu& vcpu, GuestAddress entry) {
  memory.write(GuestAddress{layout::boot_gdt}, gdt);
  write_identity_map(memory);
  set_long_mode_registers(vcpu, entry);
}

void set_long_mode_registers(Vcpu& vcpu, GuestAddress entry) {
  constexpr kvm_segment code{.limit = ~0U, .selector = 0x10, .type = 11, .present = 1, .s = 1, .l = 1, .g = 1};
  constexpr kvm_segment data{.limit = ~0U, .selector = 0x18, .type = 3, .present = 1, .db = 1, .s = 1, .g = 1};
  constexpr uint64_t long_mode_enabled = 1 << 8, long_mode_active = 1 << 10;

  kvm_sregs special = vcpu.special_registers();
  special.gdt = {.base = layout::boot_gdt, .limit = sizeof gdt - 1};
  special.idt = {};
  special.cs = code;
  special.ds = special.es = special.fs = special.gs = special.ss = data;
  special.cr0 = X86_CR0_PE | X86_CR0_ET | X86_CR0_NE | X86_CR0_PG;
  special.cr3 = layout::boot_page_tables;
  special.cr4 = X86_CR4_PAE;
  special.efer = long_mode_enabled | long_mode_active;
  vcpu.set_registers({.rsi = layout::boot_parameters,
                      .rsp = layout::boot_stack_top,
                      .rip = static_cast<uint64_t>(entry),
                      .rflags = X86_EFLAGS_FIXED},
                     special);
}

}  // namespace forkd::vmm
