// The baseline: the usual recipe for a clone, inside this process and with no jail, devices, socket or renewal.
#include <linux/serial_reg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>

#include "base/file.h"
#include "bench/compare/contender.h"
#include "bench/serial/protocol.h"
#include "vmm/boot/kernel_loader.h"
#include "vmm/boot/long_mode.h"
#include "vmm/kick.h"
#include "vmm/kvm/cpuid.h"

namespace forkd::bench {
namespace {

struct Golden {
  vmm::Kvm kvm;
  vmm::CpuidTable cpuid = vmm::cpuid_for_vcpu(kvm.cpu(), 0, 1);
  uint64_t memory_bytes = 0;
  Fd memory = make_memory_file("golden");
  proto::MachineState state;
};

// Stops the vCPU once the guest has booted.
class BootBus final : public vmm::Bus {
 public:
  void port(vmm::Access access, uint16_t number, std::span<std::byte> /*data*/) override {
    if (access == vmm::Access::write && number == serial::port + UART_TX) vmm::kick(::gettid());
  }
  void mmio(vmm::Access /*access*/, uint64_t /*address*/, std::span<std::byte> data) override {
    std::ranges::fill(data, std::byte{0});
  }
  [[noreturn]] void reset() override { fail(ErrorCode::guest_failed, "the probe guest crashed"); }
};

// This part is not timed, and borrows forkd's VMM. It blocks a signal, so it needs a thread of its own.
void boot_golden(Golden& golden, const std::string& kernel) {
  vmm::block_kicks();
  check(::ftruncate(golden.memory.get(), static_cast<off_t>(golden.memory_bytes)), "size the guest's memory");
  const Mapping mapping(golden.memory_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, golden.memory.get());
  const vmm::GuestMemory memory(mapping.bytes());
  const vmm::Vm vm(golden.kvm, memory);
  proto::Shape shape;
  shape.set_vcpus(1);
  *shape.mutable_cpu() = golden.kvm.cpu();
  vmm::Vcpu vcpu(golden.kvm, vm, shape, 0);
  vcpu.prepare_for_boot(shape.cpu());
  vmm::enter_long_mode(memory, vcpu, vmm::load_kernel(memory, {.kernel = bytes_of(read_file(kernel))}));
  BootBus bus;
  vcpu.run(bus);
  *golden.state.add_vcpus() = vcpu.save();
  vm.save_irqchips(golden.state);
}

class BareClone final : public Clone {
 public:
  explicit BareClone(Golden& golden) : golden_(golden) {}

  void start(const Argv& first_command) override {
    vm_ = golden_.kvm.create_vm();
    memory_ = Mapping(golden_.memory_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, golden_.memory.get());
    // Before the devices, after which it would wait for milliseconds.
    const kvm_userspace_memory_region slot{.memory_size = golden_.memory_bytes,
                                           .userspace_addr = reinterpret_cast<uintptr_t>(memory_.bytes().data())};
    tell(vm_, KVM_SET_USER_MEMORY_REGION, &slot);
    tell(vm_, KVM_CREATE_IRQCHIP, nullptr);
    const kvm_pit_config pit{};
    tell(vm_, KVM_CREATE_PIT2, &pit);
    vcpu_ = Fd(tell(vm_, KVM_CREATE_VCPU, nullptr));
    run_area_ = Mapping(golden_.kvm.run_area_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, vcpu_.get());
    tell(vcpu_, KVM_SET_CPUID2, golden_.cpuid.get());

    const proto::VcpuState& saved = golden_.state.vcpus(0);
    tell(vcpu_, KVM_SET_REGS, saved.registers().data());
    tell(vcpu_, KVM_SET_SREGS, saved.special_registers().data());
    tell(vcpu_, KVM_SET_XSAVE, saved.xsave().data());
    tell(vcpu_, KVM_SET_LAPIC, saved.lapic().data());
    tell(vcpu_, KVM_SET_VCPU_EVENTS, saved.events().data());
    for (const std::string& chip : golden_.state.irqchips()) tell(vm_, KVM_SET_IRQCHIP, chip.data());
    run(first_command);
  }

  void run(const Argv& /*argv*/) override {
    for (const uint32_t level : {1, 0}) {
      const kvm_irq_level line{{serial::gsi}, level};
      tell(vm_, KVM_IRQ_LINE, &line);
    }
    const kvm_run& exit = *reinterpret_cast<const kvm_run*>(run_area_.bytes().data());
    for (;;) {
      tell(vcpu_, KVM_RUN, nullptr);
      if (exit.exit_reason != KVM_EXIT_IO) fail(ErrorCode::guest_failed, "the guest caused exit ", exit.exit_reason);
      std::byte& data = run_area_.bytes()[exit.io.data_offset];
      if (exit.io.direction == KVM_EXIT_IO_OUT && data == std::byte{serial::succeeded}) return;
      data = exit.io.port == serial::port + UART_LSR ? std::byte{UART_LSR_DR} : std::byte{serial::end_of_request};
    }
  }

  pid_t pid() const override { return ::getpid(); }

 private:
  static int tell(const Fd& object, unsigned long request, const void* argument) {
    return check(::ioctl(object.get(), request, argument), "do KVM's request ", _IOC_NR(request));
  }

  Golden& golden_;
  Mapping memory_;
  Fd vm_;
  Fd vcpu_;
  Mapping run_area_;
};

class BareRecipe final : public Contender {
 public:
  explicit BareRecipe(const GuestFiles& guest) : golden_{.memory_bytes = guest.memory_bytes} {
    std::async(std::launch::async, [&] { boot_golden(golden_, guest.kernel); }).get();
  }

  std::string version() const override { return FORKD_VERSION; }
  std::unique_ptr<Clone> prepare(HeadStart /*head_start*/) override { return std::make_unique<BareClone>(golden_); }

 private:
  Golden golden_;
};

}  // namespace

std::unique_ptr<Contender> make_bare_recipe(const GuestFiles& guest) {
  return std::make_unique<BareRecipe>(guest);
}

}  // namespace forkd::bench
