#pragma once

#include <asm/bootparam.h>
#include <elf.h>

#include "base/units.h"

// Valid headers for a tiny kernel of either kind, to load or to spoil.
namespace forkd::test {

struct KernelHeaders {
  static constexpr uint64_t load_address = 2 * mib, code_bytes = 1024;

  // The file is this header, the code, and then the segments.
  Elf64_Ehdr elf{.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64},
                 .e_machine = EM_X86_64,
                 .e_entry = load_address + 0x200,
                 .e_phoff = sizeof(Elf64_Ehdr) + code_bytes,
                 .e_phentsize = sizeof(Elf64_Phdr),
                 .e_phnum = 1};
  Elf64_Phdr segment{.p_type = PT_LOAD,
                     .p_offset = sizeof(Elf64_Ehdr),
                     .p_paddr = load_address,
                     .p_filesz = code_bytes,
                     .p_memsz = mib};

  // The file is two sectors that hold this header, and then the code.
  setup_header setup{.setup_sects = 1,
                     .syssize = code_bytes / 16,
                     .boot_flag = 0xaa55,
                     .header = 0x53726448,
                     .version = 0x20f,
                     .initrd_addr_max = 2 * gib - 1,
                     .xloadflags = XLF_KERNEL_64,
                     .cmdline_size = 2047,
                     .pref_address = load_address,
                     .init_size = mib};
};

}  // namespace forkd::test
