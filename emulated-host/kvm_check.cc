#include "emulated-host/kvm_check.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <ctime>
#include <future>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/fd.h"
#include "base/kvm_abi.h"
#include "base/mapping.h"
#include "base/units.h"

namespace forkd::emulated {
namespace {

// The trial guest's memory, which is mapped at the same virtual addresses.
constexpr uint64_t gdt_address = 0x1000;
constexpr uint64_t idt_address = 0x2000;
constexpr uint64_t code_address = 0x3000;
constexpr uint64_t handler_address = 0x3100;
constexpr uint64_t operand_address = 0x4000;
constexpr uint64_t page_tables_address = 0x5000;
constexpr uint64_t trial_memory_bytes = 0x10000;

constexpr uint16_t code_selector = 0x08;
constexpr uint16_t data_selector = 0x10;
constexpr uint64_t exchanged_value = 0x0123456789abcdef;

// Linux's allocator needs the first instruction, and its code patching the second. Software KVM manages neither.
constexpr auto trial_code = std::to_array<uint8_t>({
    0xf0, 0x48, 0x0f, 0xc7, 0x0f,  // lock cmpxchg16b [rdi]
    0xcc,                          // int3
    0xf4,                          // hlt
});
constexpr auto breakpoint_handler = std::to_array<uint8_t>({
    0xff, 0xc6,  // inc esi
    0x48, 0xcf,  // iretq
});

void write_trial_guest(std::span<std::byte> memory) {
  const auto put = [&](uint64_t address, const auto& value) { std::memcpy(&memory[address], &value, sizeof value); };
  constexpr uint64_t flat_code_64 = 0x00af9b000000ffff;
  constexpr uint64_t flat_data = 0x00cf93000000ffff;
  put(gdt_address + code_selector, flat_code_64);
  put(gdt_address + data_selector, flat_data);

  constexpr uint64_t breakpoint_gate_offset = uint64_t{3} * 16;
  constexpr uint64_t present_interrupt_gate = uint64_t{0x8e} << 40;
  put(idt_address + breakpoint_gate_offset, present_interrupt_gate | uint64_t{code_selector} << 16 | handler_address);

  constexpr uint64_t present_writable = 0x3;
  constexpr uint64_t large_page = 0x80;
  put(page_tables_address, (page_tables_address + page_bytes) | present_writable);
  put(page_tables_address + page_bytes, (page_tables_address + 2 * page_bytes) | present_writable);
  put(page_tables_address + 2 * page_bytes, large_page | present_writable);

  put(code_address, trial_code);
  put(handler_address, breakpoint_handler);
}

void copy_supported_cpuid(int kvm, int vcpu) {
  constexpr uint32_t max_entries = 256;  // The kernel's KVM_MAX_CPUID_ENTRIES.
  std::vector<uint32_t> table((sizeof(kvm_cpuid2) + max_entries * sizeof(kvm_cpuid_entry2)) / sizeof(uint32_t));
  table[0] = max_entries;
  check(::ioctl(kvm, KVM_GET_SUPPORTED_CPUID, table.data()), "read KVM's CPU features");
  check(::ioctl(vcpu, KVM_SET_CPUID2, table.data()), "set a vCPU's features");
}

void enter_long_mode(int vcpu) {
  kvm_sregs special{};
  check(::ioctl(vcpu, KVM_GET_SREGS, &special), "read a vCPU's special registers");
  constexpr uint8_t executable_accessed = 11;
  constexpr uint8_t writable_accessed = 3;
  special.cs = {.limit = UINT32_MAX,
                .selector = code_selector,
                .type = executable_accessed,
                .present = 1,
                .s = 1,
                .l = 1,
                .g = 1};
  special.ss = special.ds = special.es = special.fs = special.gs = {
      .limit = UINT32_MAX, .selector = data_selector, .type = writable_accessed, .present = 1, .db = 1, .s = 1, .g = 1};
  special.gdt = {.base = gdt_address, .limit = page_bytes - 1};
  special.idt = {.base = idt_address, .limit = page_bytes - 1};
  special.cr0 = 0x80000031;  // PG, NE, ET, PE
  special.cr3 = page_tables_address;
  special.cr4 = 0x20;    // PAE
  special.efer = 0x500;  // LMA, LME
  check(::ioctl(vcpu, KVM_SET_SREGS, &special), "put a vCPU in long mode");

  constexpr uint64_t always_set_flag = 0x2;
  const kvm_regs registers{.rbx = exchanged_value,
                           .rdi = operand_address,
                           .rsp = trial_memory_bytes,
                           .rip = code_address,
                           .rflags = always_set_flag};
  check(::ioctl(vcpu, KVM_SET_REGS, &registers), "set a vCPU's registers");
}

// Returns false if the guest uses half a second. That is processor time, so a busy machine cannot change the verdict.
bool run_with_time_limit(int vcpu) {
  // The signal is blocked except inside KVM_RUN, so it needs no handler and the process's own are left alone.
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, nullptr);
  const std::array<uint32_t, 3> mask_in_guest{sizeof(uint64_t), ~(uint32_t{1} << (SIGURG - 1)), UINT32_MAX};
  check(::ioctl(vcpu, KVM_SET_SIGNAL_MASK, mask_in_guest.data()), "set a vCPU's signal mask");

  sigevent event{.sigev_signo = SIGURG, .sigev_notify = SIGEV_THREAD_ID};
  event._sigev_un._tid = ::gettid();
  timer_t timer{};
  check(::timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer), "create a timer");
  const std::unique_ptr<timer_t, void (*)(timer_t*)> timer_owner(&timer, [](timer_t* id) { ::timer_delete(*id); });
  const itimerspec limit{.it_value = {.tv_nsec = 500'000'000}};
  check(::timer_settime(timer, 0, &limit, nullptr), "start a timer");

  while (::ioctl(vcpu, KVM_RUN, 0) < 0) {
    if (errno != EINTR && errno != EAGAIN) fail_errno(errno, "run a vCPU");
    itimerspec left{};
    check(::timer_gettime(timer, &left), "read a timer");
    if (left.it_value.tv_nsec == 0) return false;
  }
  return true;
}

bool trial_guest_finishes(int kvm) {
  const Mapping memory(trial_memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
  write_trial_guest(memory.bytes());

  const Fd vm(check(retry_interrupted([&] { return ::ioctl(kvm, KVM_CREATE_VM, 0); }), "create a VM"));
  const kvm_userspace_memory_region slot{.memory_size = trial_memory_bytes,
                                         .userspace_addr = reinterpret_cast<uint64_t>(memory.bytes().data())};
  check(::ioctl(vm.get(), KVM_SET_USER_MEMORY_REGION, &slot), "give a VM memory");
  // Intel's KVM wants three unused pages below 4 GiB.
  constexpr uint64_t tss_address = 0xfffbd000;
  check(::ioctl(vm.get(), KVM_SET_TSS_ADDR, tss_address), "place a VM's task state");

  const Fd vcpu(check(::ioctl(vm.get(), KVM_CREATE_VCPU, 0), "create a vCPU"));
  const Mapping shared(sizeof(kvm_run), PROT_READ, MAP_SHARED, vcpu.get());
  copy_supported_cpuid(kvm, vcpu.get());
  enter_long_mode(vcpu.get());
  if (!run_with_time_limit(vcpu.get())) return false;

  kvm_regs registers{};
  check(::ioctl(vcpu.get(), KVM_GET_REGS, &registers), "read a vCPU's registers");
  uint64_t operand = 0;
  std::memcpy(&operand, &memory.bytes()[operand_address], sizeof operand);
  return reinterpret_cast<const kvm_run*>(shared.bytes().data())->exit_reason == KVM_EXIT_HLT && registers.rsi == 1 &&
         operand == exchanged_value;
}

std::string why_kvm_does_not_open(int number) {
  if (number == EACCES || number == EPERM) {
    return "this user may not open /dev/kvm; join the group kvm (sudo adduser $USER kvm) and log in again, or start "
           "the container with --device /dev/kvm";
  }
  if (number == ENOENT || number == ENODEV || number == ENXIO) {
    return "there is no /dev/kvm; turn on virtualization in the firmware (in a VM, nested virtualization) and load "
           "kvm_intel or kvm_amd, or start the container with --device /dev/kvm";
  }
  return cat("cannot open /dev/kvm: ", std::strerror(number));
}

}  // namespace

KvmVerdict check_kvm() {
  const Fd kvm(::open("/dev/kvm", O_RDWR | O_CLOEXEC));
  if (!kvm) return {false, why_kvm_does_not_open(errno)};
  try {
    // A thread of its own, because the trial changes the signal mask.
    if (std::async(std::launch::async, trial_guest_finishes, kvm.get()).get()) return {true, "/dev/kvm can run Linux"};
    return {false,
            "/dev/kvm fails kernel-mode instructions that Linux needs, as software KVM does; for full speed, use a "
            "machine with VT-x or AMD-V, or a VM with nested virtualization"};
  } catch (const std::exception& error) {
    return {false, cat("/dev/kvm does not work: ", error.what(), "; see dmesg, and stop any other hypervisor")};
  }
}

}  // namespace forkd::emulated
