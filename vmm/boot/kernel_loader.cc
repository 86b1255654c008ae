#include "vmm/boot/kernel_loader.h"

#include <asm/bootparam.h>
#include <elf.h>

#include <algorithm>

#include "base/fd.h"
#include "proto/guest_layout.h"

namespace forkd::vmm {
namespace {

constexpr uint16_t boot_sector_magic = 0xaa55;
constexpr uint32_t setup_header_magic = 0x53726448;  // "HdrS"

struct LoadedKernel {
  uint64_t entry = 0;
  uint64_t end = 0;
  setup_header header{};
};

template <typename... Parts>
[[noreturn]] void reject_kernel(const Parts&... parts) {
  fail(ErrorCode::invalid_argument, "cannot load the kernel: ", parts...);
}

std::span<const std::byte> part_of(std::span<const std::byte> file, uint64_t offset, uint64_t length) {
  if (offset > file.size() || length > file.size() - offset) reject_kernel("the file is cut short");
  return file.subspan(offset, length);
}

template <typename T>
T structure_at(std::span<const std::byte> file, uint64_t offset) {
  T value;
  std::memcpy(&value, part_of(file, offset, sizeof value).data(), sizeof value);
  return value;
}

uint64_t low_memory_end(const GuestMemory& memory) {
  return memory.regions().front().bytes.size();
}

void require_room(const GuestMemory& memory, uint64_t start, uint64_t length) {
  const uint64_t end = low_memory_end(memory);
  if (start < layout::extended_memory) reject_kernel("it asks for address ", start, ", below the first MiB");
  if (start > end || length > end - start) {
    reject_kernel(format_size(length), " at address ", start, " do not fit in the guest's memory; raise --memory");
  }
}

LoadedKernel load_elf(const GuestMemory& memory, std::span<const std::byte> file) {
  const auto elf = structure_at<Elf64_Ehdr>(file, 0);
  if (elf.e_ident[EI_CLASS] != ELFCLASS64 || elf.e_machine != EM_X86_64 || elf.e_phentsize != sizeof(Elf64_Phdr)) {
    reject_kernel("the ELF file is not for x86-64");
  }
  const auto segments = part_of(file, elf.e_phoff, elf.e_phnum * sizeof(Elf64_Phdr));
  LoadedKernel kernel{.entry = elf.e_entry};
  bool entry_is_loaded = false;
  uint64_t copied_bytes = 0;
  for (size_t at = 0; at < segments.size(); at += sizeof(Elf64_Phdr)) {
    const auto segment = structure_at<Elf64_Phdr>(segments, at);
    if (segment.p_type != PT_LOAD) continue;
    const uint64_t length = std::max(segment.p_memsz, segment.p_filesz);
    require_room(memory, segment.p_paddr, length);
    // Bounds the work: a small file can name the same bytes in 65,535 segments.
    copied_bytes += segment.p_filesz;
    if (copied_bytes > low_memory_end(memory)) reject_kernel("its segments overlap");
    memory.write_bytes(GuestAddress{segment.p_paddr}, part_of(file, segment.p_offset, segment.p_filesz));
    kernel.end = std::max(kernel.end, segment.p_paddr + length);
    entry_is_loaded |= elf.e_entry - segment.p_paddr < segment.p_filesz;
  }
  if (!entry_is_loaded) reject_kernel("its entry point is not the physical address of any of its code");

  // An ELF file has no setup header, so these are the values of a current bzImage.
  kernel.header.boot_flag = boot_sector_magic;
  kernel.header.header = setup_header_magic;
  kernel.header.kernel_alignment = 16 * mib;
  kernel.header.cmdline_size = 2047;
  kernel.header.initrd_addr_max = 2 * gib - 1;
  return kernel;
}

LoadedKernel load_bzimage(const GuestMemory& memory, std::span<const std::byte> file) {
  constexpr uint64_t sector_bytes = 512, entry_offset_64 = 0x200, implied_setup_sectors = 4;
  constexpr uint16_t first_64_bit_protocol = 0x20c;
  constexpr size_t header_offset = offsetof(boot_params, hdr);
  const bool has_header = file.size() >= header_offset + sizeof(setup_header);
  const auto header = has_header ? structure_at<setup_header>(file, header_offset) : setup_header{};
  if (header.boot_flag != boot_sector_magic || header.header != setup_header_magic) {
    reject_kernel("the file is neither ELF nor a bzImage");
  }
  if (header.version < first_64_bit_protocol || (header.xloadflags & XLF_KERNEL_64) == 0) {
    reject_kernel("the bzImage has no 64-bit entry point");
  }
  const uint64_t setup_bytes =
      ((header.setup_sects == 0 ? implied_setup_sectors : header.setup_sects) + 1) * sector_bytes;
  constexpr uint64_t paragraph_bytes = 16;
  part_of(file, setup_bytes, std::max<uint64_t>(header.syssize, 1) * paragraph_bytes - (paragraph_bytes - 1));
  const auto code = file.subspan(setup_bytes);
  if (code.size() <= entry_offset_64) reject_kernel("the bzImage ends before its entry point");

  // The kernel decompresses itself in place, and needs init_size bytes for that.
  const uint64_t start = header.pref_address;
  const uint64_t length = std::max<uint64_t>(header.init_size, code.size());
  require_room(memory, start, length);
  memory.write_bytes(GuestAddress{start}, code);
  return {.entry = start + entry_offset_64, .end = start + length, .header = header};
}

void load_initramfs(const GuestMemory& memory, std::span<const std::byte> initramfs, LoadedKernel& kernel) {
  // These are the loader's to write, whatever the file has in their place.
  kernel.header.ramdisk_image = kernel.header.ramdisk_size = 0;
  if (initramfs.empty()) return;
  const uint64_t top = std::min(low_memory_end(memory), uint64_t{kernel.header.initrd_addr_max} + 1);
  if (top < kernel.end + initramfs.size() + page_bytes) {
    reject_kernel("it leaves no room for an initramfs of ", format_size(initramfs.size()), "; raise --memory");
  }
  const uint64_t start = (top - initramfs.size()) / page_bytes * page_bytes;
  memory.write_bytes(GuestAddress{start}, initramfs);
  kernel.header.ramdisk_image = start;
  kernel.header.ramdisk_size = initramfs.size();
}

void describe_memory(const GuestMemory& memory, boot_params& parameters) {
  const auto add = [&](uint64_t start, uint64_t end) {
    constexpr uint32_t usable = 1;
    parameters.e820_table[parameters.e820_entries++] = {start, end - start, usable};
  };
  add(0, layout::conventional_memory_end);
  for (const auto& region : memory.regions()) {
    const auto start = static_cast<uint64_t>(region.start);
    add(std::max(start, layout::extended_memory), start + region.bytes.size());
  }
}

}  // namespace

GuestAddress load_kernel(const GuestMemory& memory, const BootImage& image) {
  const bool is_elf = text_of(image.kernel).starts_with(ELFMAG);
  LoadedKernel kernel = is_elf ? load_elf(memory, image.kernel) : load_bzimage(memory, image.kernel);
  load_initramfs(memory, image.initramfs, kernel);

  const uint64_t longest = std::min(uint64_t{kernel.header.cmdline_size}, page_bytes - 1);
  if (image.command_line.size() > longest) reject_kernel("its command line is longer than ", longest, " bytes");
  // Fresh memory is zero, which ends the string.
  memory.write_bytes(GuestAddress{layout::command_line}, bytes_of(image.command_line));

  constexpr uint8_t unregistered_loader = 0xff;
  boot_params parameters{};
  parameters.hdr = kernel.header;
  parameters.hdr.type_of_loader = unregistered_loader;
  parameters.hdr.cmd_line_ptr = layout::command_line;
  parameters.acpi_rsdp_addr = layout::acpi_tables;
  describe_memory(memory, parameters);
  memory.write(GuestAddress{layout::boot_parameters}, parameters);
  return GuestAddress{kernel.entry};
}

}  // namespace forkd::vmm
