
#include <catch2/catch.hpp>
#include <numeric>

#include "tests/vmm/fake_guest.h"
#include "tests/vmm/kernel_headers.h"
#include "vmm/boot/acpi.h"
#include "vmm/boot/kernel_loader.h"
#include "vmm/struct_bytes.h"

namespace forkd::test {
namespace {

template <typename T>
T field_at(std::string_view bytes, uint64_t offset) {
  return vmm::struct_from<T>(std::string(bytes.substr(offset, sizeof(T))), "field");
}

// Small kernels of both kinds, whose headers a test may spoil first.
struct Kernels : KernelHeaders {
  std::string elf_file() const {
    std::string file = vmm::struct_bytes(elf) + code;
    for (int i = 0; i < elf.e_phnum; ++i) file += vmm::struct_bytes(segment);
    return file;
  }
  std::string bzimage_file() const {
    std::string setup_code(1024, '\0');
    return setup_code.replace(offsetof(boot_params, hdr), sizeof setup, vmm::struct_bytes(setup)) + code;
  }

  uint64_t load(const std::string& file) const {
    return static_cast<uint64_t>(vmm::load_kernel(memory, {bytes_of(file), bytes_of(initramfs), command_line}));
  }
  void check_refused(const std::string& file, const std::string& reason) const {
    CHECK_THAT(failure_of(ErrorCode::invalid_argument, [&] { load(file); }), Catch::Contains(reason));
  }

  FakeGuest guest;
  vmm::GuestMemory memory{guest.mapping.bytes().first(8 * mib)};
  std::string code = std::string(code_bytes, 'c'), initramfs = "initramfs", command_line = "quiet";
};

TEST_CASE_METHOD(Kernels, "an ELF file or a bzImage is loaded with its initramfs, command line and memory map") {
  memory = guest.memory;
  CHECK(load(GENERATE(true, false) ? elf_file() : bzimage_file()) == load_address + 0x200);
  CHECK(guest.peek(load_address, code.size()) == code);

  const auto parameters = field_at<boot_params>(guest.peek(layout::boot_parameters, page_bytes), 0);
  CHECK(guest.peek(parameters.hdr.ramdisk_image, parameters.hdr.ramdisk_size) == initramfs);
  CHECK(uint64_t{parameters.hdr.ramdisk_image} == 2 * gib - page_bytes);
  CHECK(guest.peek(parameters.hdr.cmd_line_ptr, command_line.size() + 1) == command_line + '\0');
  REQUIRE(int{parameters.e820_entries} == 3);
  CHECK(parameters.e820_table[1].addr + parameters.e820_table[1].size == layout::hole_start);
  CHECK(uint64_t{parameters.e820_table[2].addr} == layout::hole_end);
  CHECK(uint64_t{parameters.e820_table[2].size} == FakeGuest::high_bytes);
}

TEST_CASE_METHOD(Kernels, "a kernel that is cut anywhere is refused") {
  const std::string file = GENERATE(true, false) ? elf_file() : bzimage_file();
  // A bzImage gives its length only to the nearest 16 bytes.
  for (size_t length = 0; length + 16 <= file.size(); length += 7) check_refused(file.substr(0, length), "cannot load");
}

TEST_CASE_METHOD(Kernels, "a malformed ELF file is refused") {
  SECTION("another machine") {
    elf.e_machine = EM_AARCH64;
    check_refused(elf_file(), "not for x86-64");
  }
  SECTION("an offset that wraps") {
    segment.p_offset = UINT64_MAX - 8;
    check_refused(elf_file(), "cut short");
  }
  SECTION("a segment over the boot structures") {
    segment.p_paddr = layout::boot_parameters;
    check_refused(elf_file(), "below the first MiB");
  }
  SECTION("an entry point outside the code") {
    elf.e_entry = load_address - 1;
    check_refused(elf_file(), "entry point");
  }
  SECTION("the same segment over and over") {
    elf.e_phnum = 10'000;
    check_refused(elf_file(), "overlap");
  }
}

TEST_CASE_METHOD(Kernels, "a bzImage without a 64-bit entry point is refused") {
  setup.syssize = 1;
  code.resize(16);
  check_refused(bzimage_file(), "ends before its entry point");
  setup.xloadflags = 0;
  check_refused(bzimage_file(), "no 64-bit entry point");
}

TEST_CASE_METHOD(Kernels, "what does not fit in memory is refused") {
  const auto check_both = [&](const std::string& reason) {
    check_refused(elf_file(), reason);
    check_refused(bzimage_file(), reason);
  };
  SECTION("the kernel") {
    segment.p_memsz = setup.init_size = 7 * mib;
    check_both("raise --memory");
  }
  SECTION("an address that wraps") {
    segment.p_paddr = setup.pref_address = UINT64_MAX - 8;
    check_both("raise --memory");
  }
  SECTION("the initramfs") {
    initramfs.resize(6 * mib);
    check_both("raise --memory");
  }
  SECTION("the command line") {
    command_line.resize(2048, 'x');
    check_both("command line");
  }
}

TEST_CASE("every ACPI table is reachable from the RSDP and sums to zero") {
  constexpr size_t header = 36, rsdp_xsdt = 24, fadt_dsdt = 140;
  const uint32_t vcpus = GENERATE(1, 16);
  const std::string all = vmm::make_acpi_tables(vcpus, vmm::DeviceTable::for_new_guests());
  const auto sum = [](const std::string& bytes) { return std::accumulate(bytes.begin(), bytes.end(), 0) & 0xff; };
  const auto follow = [&](const std::string& from, size_t pointer, const std::string& signature) {
    const uint64_t offset = field_at<uint64_t>(from, pointer) - layout::acpi_tables;
    std::string table = all.substr(offset, field_at<uint32_t>(all, offset + signature.size()));
    CHECK(table.starts_with(signature));
    CHECK(sum(table) == 0);
    return table;
  };
  CHECK(all.starts_with("RSD PTR "));
  CHECK(sum(all.substr(0, 20)) == 0);
  CHECK(sum(all.substr(0, 36)) == 0);
  CHECK(layout::acpi_tables + all.size() <= layout::extended_memory);
  const std::string xsdt = follow(all, rsdp_xsdt, "XSDT");
  follow(follow(xsdt, header, "FACP"), fadt_dsdt, "DSDT");
  // Two words, a LAPIC for each vCPU, and the IOAPIC.
  CHECK(follow(xsdt, header + 8, "APIC").size() == header + 8 + 8 * vcpus + 12);
}

}  // namespace
}  // namespace forkd::test
