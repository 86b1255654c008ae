// The loader of ELF kernels and bzImages.
#include <sys/mman.h>

#include "base/fd.h"
#include "base/mapping.h"
#include "proto/guest_layout.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/target.h"
#include "tests/vmm/kernel_headers.h"
#include "vmm/boot/kernel_loader.h"
#include "vmm/struct_bytes.h"

namespace forkd::fuzz {
namespace kernel {
namespace {

// The file is its parts in a row, so that a mutation can stay within one header.
enum Kind : uint8_t { part = 1, zeros, initramfs_bytes, command_line_bytes };

constexpr uint64_t memory_bytes = 4 * mib;

// A write that strays from the pages that the boot protocol names ends the process.
Mapping fenced_memory() {
  Mapping mapping(memory_bytes + mib, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
  const auto allow = [&](uint64_t start, uint64_t length) {
    check(::mprotect(&mapping.bytes()[start], length, PROT_READ | PROT_WRITE), "open guest memory");
  };
  allow(layout::boot_parameters, page_bytes);
  allow(layout::command_line, page_bytes);
  allow(layout::extended_memory, memory_bytes - layout::extended_memory);
  return mapping;
}

void run(std::string_view input) {
  const Script script(input);
  std::string joined;
  for (const Step& each : script.steps()) {
    if (each.kind == part) joined += each.bytes;
    if (each.kind == zeros) joined.append(each.number % page_bytes, '\0');
  }
  // Without spare capacity, in which a read past the end would go unseen.
  const std::vector<char> file(joined.begin(), joined.end());
  const std::string initramfs(script.number(initramfs_bytes).value_or(0) % (4 * page_bytes), 'i');
  const std::string command_line(script.number(command_line_bytes).value_or(0) % (2 * page_bytes), 'c');

  static const Mapping mapping = fenced_memory();
  const vmm::GuestMemory memory(mapping.bytes().first(memory_bytes));
  const auto text_at = [&](uint64_t address, uint64_t length) {
    return std::string(text_of(memory.at(vmm::GuestAddress{address}, length)));
  };
  std::memset(&mapping.bytes()[layout::command_line], 0, page_bytes);
  uint64_t entry = 0;
  const vmm::BootImage image{std::as_bytes(std::span(file)), bytes_of(initramfs), command_line};
  if (!succeeds({ErrorCode::invalid_argument}, [&] { entry = static_cast<uint64_t>(load_kernel(memory, image)); })) {
    return;
  }

  require(entry >= layout::extended_memory && entry < memory_bytes, "the entry point is in memory");
  const auto parameters = vmm::struct_from<boot_params>(text_at(layout::boot_parameters, page_bytes), "parameters");
  const uint64_t start = parameters.hdr.ramdisk_image, length = parameters.hdr.ramdisk_size;
  require(length == initramfs.size() && text_at(start, length) == initramfs, "the kernel is told of its initramfs");
  require(entry - start >= length, "the initramfs spares the entry point");
  require(text_at(parameters.hdr.cmd_line_ptr, command_line.size() + 1) == command_line + '\0',
          "the command line is whole");
}

std::vector<std::string> seeds() {
  constexpr uint64_t code_bytes = test::KernelHeaders::code_bytes;
  test::KernelHeaders headers;
  headers.elf.e_phnum = 2;
  const auto part_of = [](const auto& header) { return step(part, vmm::struct_bytes(header)); };
  const std::string rest = step(zeros, 2 * code_bytes) + step(initramfs_bytes, 100) + step(command_line_bytes, 10);
  return {part_of(headers.elf) + step(zeros, code_bytes) + part_of(headers.segment) + part_of(headers.segment) + rest,
          step(zeros, offsetof(boot_params, hdr)) + part_of(headers.setup) + rest};
}

}  // namespace
}  // namespace kernel

const Target kernel_target{"kernel", kernel::run, kernel::seeds};

}  // namespace forkd::fuzz
